"""Keep secrets out of files and messages. In a file, `${NAME}` stands for the environment variable that holds one.

A value is known as a secret by its name, such as `api_key`, or by its place in a URL or a connection string.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Place: TypeAlias = tuple[str, ...]
"""The keys that lead to a value."""

REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
"""`${NAME}`; or `$${`, which stands for the characters `${`."""

_SURELY_SECRET = re.compile(
    r"(?:.*_)?(?:pass(?:word|wd|phrase)(?:_db)?|secret_key_base|authorization|(?:db|ftp|smtp|sql|user)_?(?:pass|pwd)"
    r"|(?:api|access|account|auth|licen[cs]e|private|secret|signing|subscription)_?(?:key|token|secret))s?(?:_\d+)?"
)
_LIKELY_SECRET = re.compile(r"(?:.*_)?(?:secret|token|credentials?|cookies?|auth)(?:_\d+)?")
_MAY_BE_SECRET = re.compile(r"(?:.*_)?(?:key|pass|pwd|password)(?:_.*)?")
"""A value under such a name is a secret if it `_LOOKS_RANDOM`."""
_LOOKS_RANDOM = re.compile(
    r"(?=.*\d.*[A-Za-z].*\d)(?=.*[A-Za-z0-9]{12})[\w+/=-]{16,}|(?:sk|ghp|hf)[-_][\w-]{8,}"
)
_PLAIN_WORD = re.compile(r"[A-Z]{2,5}|.|none|basic")
"""Such as a coin's symbol or a player's mark, which may be called a `token`."""
_SECRET_IN_A_QUERY = ("key", "sig", "signature")
_TOKEN_OF_A_TEXT = re.compile(r"(?:.*_)?(?:bos|cls|end|eos|mask|pad|sep|start|stop|unk)_token")
_URL_PASSWORD = re.compile(
    r"(?:://|\A(?=\S+@(?:tcp|unix)\())[^/\s:]*:(?!\d+(?:[/?#]|\Z))(?P<secret>[^\s/]+|[^\s@]+)@"
)
_URL_TOKEN = re.compile(r"://(?P<secret>[\w-]{20,})@")
_BEARER = re.compile(r"\bBearer (?P<secret>[\w.~+/=-]{8,})")
_SETTING = re.compile(r"(?<![\w-])(?P<key>[\w-]+)=(?P<secret>[^\s&;]+)")
_SHORTEST_HIDDEN = 6
"""A shorter secret would be found in ordinary words."""
_hidden: set[str] = set()


def is_secret_name(name: str, surely: bool = False) -> bool:
    """Return whether a key or a variable of this name holds a secret. With `surely`, `token` and its like do not."""
    words = _words(name)
    if _SURELY_SECRET.fullmatch(words):
        return True
    return not surely and bool(_LIKELY_SECRET.fullmatch(words)) and not _TOKEN_OF_A_TEXT.fullmatch(words)


def _words(name: str) -> str:
    """Return a name in lower case, with `_` between its words."""
    split = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z0-9]+", "_", split.lower()).strip("_")


def map_values(value: Any, change: Callable[[Any, Place], Any], place: Place = ()) -> Any:
    """Return nested JSON values, with `change(value, place)` in place of each one that has no parts."""
    if isinstance(value, Mapping):
        return {key: map_values(item, change, (*place, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            map_values(item, change, (*place, _name_in(value, index))) for index, item in enumerate(value)
        ]
    return change(value, place)


def _name_in(items: Sequence[Any], index: int) -> str:
    """Return an item's index as text; or in a command line, the flag before it, as `password` for `--password`."""
    before = items[index - 1] if index else None
    is_flag = isinstance(before, str) and before.startswith("--") and is_secret_name(before)
    return str(before).removeprefix("--") if is_flag else str(index)


def find_secrets(values: Any, surely: bool = False) -> dict[Place, str]:
    """Return the secrets that are written out in nested JSON values, by their places. See `is_secret_name`."""
    found: dict[Place, str] = {}

    def collect(value: Any, place: Place) -> None:
        found.update({where: str(value)[span] for where, span in _secret_spans(value, place, surely)})

    map_values(values, collect)
    return found


def without_secrets(values: Any, place: Place = ()) -> Any:
    """Return nested JSON values with a reference for each secret, such as `${TWINRL_API_KEY}` for `api_key`."""

    def replace(value: Any, place: Place) -> Any:
        spans = sorted(_secret_spans(value, place, surely=False), key=lambda each: -each[1].start)
        for where, span in spans:
            text = str(value)
            variable = _words("_".join(("twinrl", *where))).upper()
            value = f"{text[: span.start]}${{{variable}}}{text[span.stop :]}"
        return value

    return map_values(values, replace, place)


def _secret_spans(value: Any, place: Place, surely: bool) -> Iterator[tuple[Place, slice]]:
    """Yield where each secret is in the text of one value, with a place that tells it from the others."""
    if type(value) is int and place and is_secret_name(place[-1], surely=True):
        yield place, slice(0, len(str(value)))
    if not isinstance(value, str) or not value:
        return
    if _is_secret(value, place, surely):
        if not variables_in(value):
            yield place, slice(0, len(value))
        return
    end = 0
    for password in _URL_PASSWORD.finditer(value):
        end = password.end()
        if not variables_in(password["secret"]):
            yield (*place, "password"), slice(*password.span("secret"))
    for token in (*_URL_TOKEN.finditer(value), *_BEARER.finditer(value)):
        if token.start() >= end:
            end = token.end()
            yield (*place, "token"), slice(*token.span("secret"))
    for setting in _SETTING.finditer(value, end):
        is_in_a_query = value[: setting.start()].endswith(("?", "&"))
        last_word = _words(setting["key"]).rpartition("_")[2]
        is_secret = is_secret_name(setting["key"], surely) or last_word == "pwd"
        is_secret |= is_in_a_query and last_word in _SECRET_IN_A_QUERY
        if is_secret and not variables_in(setting["secret"]):
            yield (*place, setting["key"]), slice(*setting.span("secret"))


def _is_secret(text: str, place: Place, surely: bool) -> bool:
    """Return whether the whole of a value is one, going by the keys that lead to it."""
    if any(is_secret_name(key, surely or bool(_PLAIN_WORD.fullmatch(text))) for key in place):
        return True
    if surely or not place:
        return False
    if _words(place[-1]) == "pwd":  # Unless it is the working folder.
        return not re.match(r"[/~.]|[A-Za-z]:[/\\]", text)
    return bool(_MAY_BE_SECRET.fullmatch(_words(place[-1])) and _LOOKS_RANDOM.fullmatch(text))


def variables_in(values: Any) -> list[str]:
    """Return the name in each `${NAME}` among nested JSON values, once."""
    names: list[str] = []
    map_values(values, lambda value, _: names.extend(REFERENCE.findall(str(value))))
    return [name for name in dict.fromkeys(names) if name]


def hide_from_messages(*secrets: str) -> None:
    """Have `hidden` leave these out from now on."""
    _hidden.update(secret for secret in secrets if len(secret) >= _SHORTEST_HIDDEN)


def hidden(message: str) -> str:
    """Return a message with `***` for each secret that a config has held, and for any password in a URL."""
    for secret in sorted(_hidden, key=len, reverse=True):
        message = message.replace(secret, "***")
    return _URL_PASSWORD.sub(lambda found: f"{found[0][: -len(found['secret']) - 1]}***@", message)
