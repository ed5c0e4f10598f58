"""Write the folder of a C export: a header, the policy, and its self-test."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twinrl.core.errors import RunError
from twinrl.core.execution.backend import ExportSource
from twinrl.core.model.serving import Serving
from twinrl.core.ops import Array
from twinrl.core.seals import seal
from twinrl.interop.export.c.interface import MARKER, Interface, Member, file_names, struct_dtype
from twinrl.interop.export.c.network import TEMPLATES, generate_network
from twinrl.interop.export.c.self_test import make_vectors
from twinrl.interop.export.reference import Reference

_LINE_WIDTH = 110
_NOISE_MEANINGS = {
    "normal": "standard normal",
    "uniform": "uniform in [0, 1)",
    "gumbel": "Gumbel: -logf(-logf(u)), with u uniform in (0, 1)",
}


class Footprint(NamedTuple):
    """The memory that a C export needs. `Export` describes the fields."""

    weight_bytes: int
    working_bytes: int
    state_bytes: int


def write_c(source: ExportSource, reference: Reference, interface: Interface, folder: Path) -> Footprint:
    """Make `folder` and write the export's files there. The self-test's answers come from `reference`."""
    vectors = make_vectors(reference)
    network = generate_network(source, interface.name)
    state_bytes = struct_dtype(interface.state).itemsize if interface.state else 0
    # A step builds the next state on the stack.
    footprint = Footprint(network.weight_bytes, network.buffer_bytes + state_bytes, state_bytes)
    addresses = _addresses(interface)
    folder.mkdir()
    for template, file_name in file_names(interface.name).items():
        text = render(
            template,
            interface,
            network=network,
            arguments=[addresses[name] for name in network.arguments],
            footprint=footprint,
            comments=_comments(source.serving, interface),
            vectors=vectors,
            steps=len(next(iter(vectors.inputs.values()))),
            literal=_literal,
        )
        (folder / file_name).write_text(text, encoding="ascii")
    seal(folder, "h", folder / file_names(interface.name)["policy.h"])
    return footprint


def render(template: str, interface: Interface, **values: object) -> str:
    """Return the text of one of the `templates`, for the export with this `interface`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{template}.j2").render(marker=MARKER, **vars(interface), **values)


def _addresses(interface: Interface) -> dict[str, str]:
    """Return, by the name of each input and output, where it lies while `NAME_act` runs."""
    addresses = {member.name: f"(const void *)&in->{member.name}" for member in interface.inputs}
    addresses |= {member.name: f"(void *)&out->{member.name}" for member in interface.outputs}
    for member in interface.state:
        addresses[member.name] = f"(const void *)&state->{member.name}"
        addresses[f"next_{member.name}"] = f"(void *)&next.{member.name}"
    return addresses


def _comments(serving: Serving, interface: Interface) -> Mapping[str, str]:
    """Return the header's remark on each member, by its name. No text of the user's gets into one."""
    remarks: dict[str, list[str]] = {member.name: [] for member in (*interface.inputs, *interface.outputs)}

    def remark(name: str, text: str) -> None:
        if name in remarks:
            remarks[name].append(text)

    for member in (*interface.inputs, *interface.outputs):
        if len(member.shape) > 1:
            remark(member.name, f"{' x '.join(map(str, member.shape))}, the last varying fastest")
    for field in serving.adapter.actions.fields:
        name = serving.action_names[field.name]
        if np.ndim(field.compact_low) == np.ndim(field.compact_high) == 0:
            remark(name, f"from {field.compact_low:g} to {field.compact_high:g}")
        remark(f"prev_{name}", "the action of the last step, which you copy here; not read after a reset")
    for name, factor in serving.noise.items():
        kinds = [f"{math.prod(shape)} {_NOISE_MEANINGS[kind]}" for kind, shape in factor.noise.values()]
        remark(name, f"fresh at each step; {', then '.join(kinds)}")
    remark("prev_reward", "the reward of the last step; not read after a reset")
    remark("action_mask", "true for each allowed choice")
    return {name: "; ".join(texts) for name, texts in remarks.items()}


def _literal(member: Member, value: Array) -> str:
    """Return the C initialiser of a member that holds `value`."""
    if member.dtype != "float32":
        numbers = [str(int(number)) for number in np.ravel(value)]
    elif np.isfinite(value).all():
        numbers = [f"{np.float32(number)!s}f" for number in np.ravel(value)]
    else:
        raise RunError(
            f"the model's {member.name} holds a NaN or an infinity: its weights may have diverged."
        )
    if not member.shape:
        return numbers[0]
    lines = textwrap.wrap(", ".join(numbers), _LINE_WIDTH, subsequent_indent=" " * 12, break_on_hyphens=False)
    return "{" + "\n".join(lines) + "}"
