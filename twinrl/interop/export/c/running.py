"""Compile a C export, and run it in a process of its own."""

import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from twinrl.core.errors import RunError
from twinrl.core.ops import Array
from twinrl.interop.export.c.interface import Interface, struct_dtype
from twinrl.interop.export.c.writing import render

_COMPILERS = ("cc", "gcc", "clang")


def find_compiler() -> list[str] | None:
    """Return the command in `$CC`, or else the first usual compiler on the path. None if it is not there."""
    named = shlex.split(os.environ.get("CC", ""))
    commands = [named] if named else [[name] for name in _COMPILERS]
    return next((command for command in commands if shutil.which(command[0])), None)


class CProgram:
    """A C export, built for this machine. It is called as the other formats' runners are, with a batch.

    Args:
        folder: The export.
        interface: What its header declares.
        compiler: The command that compiles it.
        flags: Further arguments of that command.
    """

    def __init__(
        self, folder: Path, interface: Interface, compiler: Sequence[str], flags: Sequence[str] = ("-O1",)
    ) -> None:
        self._interface = interface
        build = Path(tempfile.mkdtemp(prefix="twinrl-"))
        weakref.finalize(self, shutil.rmtree, build, ignore_errors=True)
        self._program = build / "driver"
        driver = build / "driver.c"
        driver.write_text(render("driver.c", interface), encoding="ascii")
        folder = folder.absolute()
        sources = [driver, *sorted(folder.glob("*.c"))]
        arguments = ["-std=c99", *flags, "-I", folder, *sources, "-o", self._program, "-lm"]
        command = [*compiler, *map(str, arguments)]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if built.returncode:
            complaints = [line for line in built.stderr.splitlines() if "error" in line] or [built.stderr]
            raise RunError(
                f"{shlex.join(compiler)} cannot build the C for this machine, to check it: {complaints[0]:.300}"
            )

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run each row of a batch as one step, from the state that the row holds."""
        interface = self._interface
        rows = len(next(iter(inputs.values())))
        state = np.zeros(rows, struct_dtype(interface.state))
        given = np.zeros(rows, struct_dtype(interface.inputs))
        for structs, members in ((state, interface.state), (given, interface.inputs)):
            for member in members:
                structs[member.name] = inputs[member.name]

        request = b"".join(state[row].tobytes() + given[row].tobytes() for row in range(rows))
        answer_dtype = np.dtype([("state", state.dtype), ("outputs", struct_dtype(interface.outputs))])
        answers = np.frombuffer(self._run("act", request), answer_dtype)
        outputs = {member.name: answers["outputs"][member.name] for member in interface.outputs}
        outputs |= {f"next_{member.name}": answers["state"][member.name] for member in interface.state}
        return {name: x.copy() for name, x in outputs.items()}

    def self_test(self) -> int:
        """Return what `NAME_self_test` does: the number of wrong values."""
        return int(self._run("self-test", b""))

    def _run(self, task: str, request: bytes) -> bytes:
        try:
            done = subprocess.run([self._program, task], input=request, capture_output=True)
        except OSError as error:
            raise RunError(
                f"the compiled C cannot be run, to check it: {error.strerror}. "
                "CC must name a compiler for this machine, and TMPDIR a folder where programs may run."
            ) from None
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip()
            raise RunError(f"the compiled C stopped with status {done.returncode}. {complaint:.500}".strip())
        return done.stdout
