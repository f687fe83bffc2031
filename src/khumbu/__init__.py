"""Speech recognition, from audio and transcripts to a trained and scored model."""

from khumbu.api import (
    compare,
    export_onnx,
    import_corpus,
    import_icefall,
    load,
    new_recipe,
    perplexity,
    run_recipe,
    score,
    status,
    train_lm,
    write_transcript,
)
from khumbu.base.errors import UserError
from khumbu.base.version import __version__ as __version__

__all__ = [
    "UserError", "compare", "export_onnx", "import_corpus", "import_icefall", "load", "new_recipe", "perplexity",
    "run_recipe", "score", "status", "train_lm", "write_transcript",
]  # fmt: skip
