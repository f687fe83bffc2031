"""Parsing of decoding method names, such as `rnnt-beam-lm-rescore`."""

from dataclasses import dataclass

from khumbu.base.errors import UserError

_SECOND_PASS_MODIFIERS = ("rescore", "neural", "attention", "nbest", "lattice")
_ALLOWED_MODIFIERS = {
    ("ctc", "greedy"): (),
    ("rnnt", "greedy"): (),
    ("ctc", "beam"): ("lm", "tokenlm", "rescore", "neural", "attention"),
    ("rnnt", "beam"): ("lm", "tokenlm", "lodr", "rescore", "neural", "attention"),
    ("hmm", "beam"): ("lm", "rescore", "neural"),
    ("attention", "greedy"): (),
    ("attention", "beam"): ("lm", "tokenlm", "lodr", "rescore", "neural"),
    ("ctc", "hlg"): ("nbest", "lattice"),
    ("rnnt", "fast-beam"): ("lg",),
}
"""The modifiers of each `(head, search)` pair, in the required order. Only `beam` accepts more than one at a time."""
_LEXICON_MODIFIERS = _ALLOWED_MODIFIERS["hmm", "beam"]
_RESOURCE_BY_MODIFIER = {"lm": "word", "tokenlm": "token", "nbest": "rescore", "lattice": "rescore"}


def _format_valid_methods() -> str:
    """Return the syntax of all method names, with optional modifiers in brackets."""
    patterns = []
    for (head, search), allowed_modifiers in _ALLOWED_MODIFIERS.items():
        suffixes = "".join(f"[-{modifier}]" for modifier in allowed_modifiers)
        suffixes = suffixes.replace("][-lattice", "|-lattice")  # nbest and lattice are mutually exclusive.
        patterns.append(f"{head}-{search}{suffixes}")
    return ", ".join(patterns)


@dataclass(frozen=True)
class DecodingMethod:
    """A model head, a search algorithm, and modifiers that add shallow fusion, a decoding graph or rescoring."""

    head: str
    search: str
    modifiers: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: str) -> "DecodingMethod":
        """Parse a name of the form `HEAD-SEARCH[-MODIFIER]...`. Raise `UserError` if it is invalid."""
        for (head, search), allowed_modifiers in _ALLOWED_MODIFIERS.items():
            prefix = f"{head}-{search}"
            if name == prefix or name.startswith(prefix + "-"):
                modifiers = tuple(name.removeprefix(prefix).split("-")[1:])
                canonical_modifiers = tuple(modifier for modifier in allowed_modifiers if modifier in modifiers)
                if modifiers == canonical_modifiers and (search == "beam" or len(modifiers) < 2):
                    return cls(head, search, modifiers)
        raise UserError(f'Unknown decoding method "{name}". Valid methods: {_format_valid_methods()}.')

    def __str__(self) -> str:
        return "-".join((self.head, self.search, *self.modifiers))

    @property
    def needs_k2(self) -> bool:
        return self.search in ("hlg", "fast-beam")

    @property
    def supports_phones(self) -> bool:
        """Whether the method can convert the output of a phone model to words."""
        if self.search == "beam":
            return self.head != "attention" and all(modifier in _LEXICON_MODIFIERS for modifier in self.modifiers)
        return self.search == "hlg"

    def validate_for_phones(self) -> None:
        """Raise `UserError` unless the method `supports_phones`."""
        if not self.supports_phones:
            head = "ctc" if self.head == "attention" else self.head
            raise UserError(
                f"The model outputs phones, which {self} cannot convert to words. "
                f"Use {head}-beam[-lm][-rescore][-neural]."
            )

    @property
    def supports_streaming(self) -> bool:
        """Whether the method can decode audio incrementally, chunk by chunk."""
        return not self.needs_k2 and "attention" not in self.required_heads

    @property
    def required_resources(self) -> tuple[str, ...]:
        """The names of the LMs and graphs that the method needs: word, token, lodr, rescore, neural, hlg or lg."""
        resources = ["hlg"] if self.search == "hlg" else []
        for modifier in self.modifiers:
            if modifier != "attention":
                resources.append(_RESOURCE_BY_MODIFIER.get(modifier, modifier))
        return tuple(resources)

    @property
    def required_heads(self) -> tuple[str, ...]:
        """The model heads that the method evaluates, including the attention decoder if it rescores."""
        return (self.head, "attention") if "attention" in self.modifiers else (self.head,)

    @property
    def first_pass_method(self) -> "DecodingMethod":
        """The method without its rescoring modifiers."""
        modifiers = tuple(modifier for modifier in self.modifiers if modifier not in _SECOND_PASS_MODIFIERS)
        return DecodingMethod(self.head, self.search, modifiers)
