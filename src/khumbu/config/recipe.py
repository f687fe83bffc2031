"""The settings of a recipe. docs/config.md is generated from these types."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from khumbu.base.errors import UserError
from khumbu.config.methods import DecodingMethod
from khumbu.config.model import FbankConfig, ModelConfig, NormalizerName
from khumbu.config.section import (
    ConfigSection,
    DeviceName,
    Identifier,
    IdentifierTuple,
    PathTuple,
    PositiveFloat,
    PositiveInt,
    ScalarToList,
    UnitInterval,
)

NonNegativeFloat = Annotated[float, Field(ge=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
NgramOrder = Annotated[int, Field(ge=1, le=32)]


class CorpusConfig(ConfigSection):
    dir: Path | None = None
    """A corpus that is already on disk; `--corpus-dir` sets it. Otherwise it is downloaded."""
    source: Path | None = None
    """A table, folder or other [source](corpora.md) that `local/data.sh` imports, as `khumbu new` sets it up."""
    manifests: Path | None = None
    """A folder of ready Lhotse cuts, such as icefall's `data/fbank`, to use instead of `local/data.sh`."""
    train: IdentifierTuple = Field(default=("train",), min_length=1)
    """The parts of the corpus that form the `train` set."""
    dev: IdentifierTuple = ()
    """The parts that form the `dev` set. With none, it is cut from train."""
    test: IdentifierTuple = ("test",)
    """The test sets, each scored under its own name."""
    noise: IdentifierTuple = ()
    """Parts without transcripts, mixed into training speech."""
    extras: IdentifierTuple = ()
    """Other things for `local/data.sh` to download, such as LM files."""
    dev_share: UnitInterval = Field(default=0.1, gt=0, lt=1)
    """The share of train that becomes dev, up to five hours."""
    test_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """If it is given, the one test set is cut from train in the same way."""
    normalize: NormalizerName = "none"
    """The [form of text](scoring.md#training-targets) that the model learns to write. It also applies to LM text."""
    synthetic: bool = False
    """Labels the results as measured on synthetic speech."""

    @property
    def parts_by_split(self) -> dict[str, tuple[str, ...]]:
        """The parts of each set that is not cut from train."""
        tests = {} if self.test_share else {name: (name,) for name in self.test}
        return {
            name: own
            for name, own in {"train": self.train, "dev": self.dev, **tests, "noise": self.noise}.items()
            if own
        }

    @model_validator(mode="after")
    def _sets_are_apart(self) -> Self:
        if self.test_share and self.test != ("test",):
            raise ValueError("test_share cuts the test set from train, so remove it or remove test")
        parts = [*self.train, *self.dev, *self.test, *self.noise]
        if twice := sorted({part for part in parts if parts.count(part) > 1}):
            raise ValueError(f'part "{twice[0]}" is named twice; train, dev, test and noise must not overlap')
        if reserved := {"train", "dev", "noise"} & set(self.test):
            raise ValueError(f'a test set cannot be called "{min(reserved)}"')
        return self


class FeaturesConfig(FbankConfig):
    extractor: Literal["auto", "kaldifeat", "lhotse"] = "auto"
    """`auto` is kaldifeat if it is installed."""
    device: DeviceName = "cpu"
    """Where stage 2 computes fbank."""
    speeds: Annotated[tuple[Annotated[float, Field(ge=0.5, le=2)], ...], ScalarToList, Field(min_length=1)] = (1.0,)
    """Training audio is stored once at each of these speeds."""

    @property
    def fbank(self) -> FbankConfig:
        return FbankConfig(sample_rate=self.sample_rate, bins=self.bins)


class TokensConfig(ConfigSection):
    unit: Literal["bpe", "char", "phone"] = "bpe"
    """SentencePiece pieces, characters, or the phones of `lexicon` (which need k2)."""
    size: PositiveInt | None = None
    """Pieces to aim for. By default it grows with the text, up to 500."""
    lexicon: Path | None = None
    """`WORD phone phone ...` lines, one for each pronunciation."""
    inherit: Literal["auto", "always", "never"] = "auto"
    """Whether to keep the tokens of `train.init`. `auto` does if they spell every word and no others are asked for."""


class LmConfig(ConfigSection):
    order: NgramOrder = 3
    """Order of the word n-gram that searches and graphs use."""
    rescore_order: NgramOrder = 4
    """Order of the word n-gram that rescores."""
    token_order: NgramOrder = 5
    """Order of the token n-gram, for `-tokenlm` methods."""
    text: PathTuple = ()
    """Text to add to the training transcripts, a sentence a line, gzipped or not."""
    arpa: Path | None = None
    """A ready word n-gram, used instead of the estimated one."""
    arpa_weight: UnitInterval = Field(default=1.0, gt=0)
    """Below 1, `arpa` is interpolated with the estimated n-gram, and has this weight."""
    rescore_arpa: Path | None = None
    """A ready n-gram for rescoring. By default `arpa` serves, if it is given."""
    prune: Annotated[tuple[NonNegativeInt, ...], ScalarToList] = ()
    """Drop n-grams seen this often or less: a count for each order from 1, the last repeating."""
    memory_gb: PositiveFloat = 2.0
    """The memory that estimation may use."""
    graph_max_ngrams: PositiveInt = 300_000
    """An n-gram larger than this is pruned before it becomes a k2 graph."""
    neural: str = "train"
    """The LM of `-neural` methods: `train`, or the name or folder of a Hugging Face causal LM."""
    neural_dim: PositiveInt = 256
    """Width of the LSTM that `train` trains."""
    neural_epochs: PositiveInt = 10
    """Its most passes over the text; the best on dev is kept."""
    neural_max_tokens: PositiveInt = 20_000_000
    """A longer text is sampled uniformly down to this many tokens."""


class LossConfig(ConfigSection):
    engine: Literal["auto", "k2", "builtin"] = "auto"
    """`auto` is k2 if it is installed for the device."""
    rnnt_topology: Literal["modified", "regular"] = "modified"
    """`modified` emits at most one token a frame, as the search does. `regular` is icefall's."""
    ctc_topology: Literal["standard", "modified"] = "standard"
    """`modified` needs no blank between equal tokens. It needs k2."""
    prune_range: int = Field(default=5, ge=2)
    """Token positions for each frame on which the joiner is evaluated."""
    ctc_weight: NonNegativeFloat = 0.5
    """Weight of CTC beside another head. Alone, it has weight 1."""
    label_smoothing: UnitInterval = Field(default=0.1, lt=1)
    """The share of the attention decoder's target that is spread over all tokens."""
    consistency_weight: NonNegativeFloat = 0
    """Weight of CR-CTC's consistency loss, relative to CTC's; its paper has 0.2. It doubles the cost of a step."""
    simple_weight: NonNegativeFloat = 0.5
    """Weight of the transducer's simple loss after warm-up."""
    lm_scale: UnitInterval = 0.25
    """Weight of the predictor-only term in the simple loss."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the pruned loss takes over. By default a tenth of the run, up to 2,000."""


class AugmentConfig(ConfigSection):
    tempo: UnitInterval = Field(default=0.15, lt=1)
    """An utterance is stretched in time by up to this share."""
    frequency_warp: UnitInterval = Field(default=0.08, lt=1)
    """Its mel axis is stretched by up to this share."""
    frequency_jitter: NonNegativeFloat = 0
    """Six points along that axis are then each moved by up to so many bins."""
    contrast: UnitInterval = Field(default=0, lt=1)
    """Its log-energies are scaled by up to this share."""
    hiss_probability: UnitInterval = 0
    """The chance that it gets random noise of about its own spectrum, 10 to 40 dB down."""
    padding_probability: UnitInterval = 0
    """The probability that its leading and trailing background is replaced with digital silence or noise."""
    time_warp: NonNegativeInt = 0
    """SpecAugment's time warp, in frames."""
    mask_probability: UnitInterval = 1.0
    """The chance that an utterance is masked and time-warped."""
    frequency_masks: NonNegativeInt = 2
    """Frequency masks for each utterance."""
    frequency_mask_bins: NonNegativeInt = 12
    """The widest frequency mask."""
    time_masks: NonNegativeInt = 10
    """The most time masks for each utterance."""
    time_mask_frames: PositiveInt = 12
    """The widest time mask."""
    time_mask_share: UnitInterval = 0.15
    """The largest share of an utterance that time masks may cover."""
    noise_probability: UnitInterval = 0.5
    """The chance that `corpus.noise` is mixed in."""
    noise_snr: tuple[float, float] = (10, 20)
    """The range of signal-to-noise ratios, in dB."""


class TrainConfig(ConfigSection):
    epochs: NonNegativeInt = 30
    """Passes over the training set. With 0, `train.init` is scored as it is."""
    batch_seconds: PositiveFloat = 60
    """Audio in one rank's batch, with its padding."""
    total_batch_seconds: PositiveFloat | None = None
    """Audio in one optimizer step over all ranks, by gradient accumulation. By default, one batch for each rank."""
    max_seconds: PositiveFloat = 40
    """Longer utterances are left out of training."""
    optimizer: Literal["auto", "muon", "scaled-adam"] = "auto"
    """`auto` is ScaledAdam with Eden for Zipformer, and otherwise Muon with linear decay."""
    lr: PositiveFloat | None = None
    """The peak learning rate. `null` is 0.015 for Muon and 0.045 for ScaledAdam."""
    pretrained_lr: PositiveFloat = 1e-4
    """Under Muon, the peak rate of the weights that come with a pretrained encoder. They are trained by Adam."""
    weight_decay: NonNegativeFloat = 0.05
    """Muon's weight decay."""
    lr_batches: PositiveFloat = 7500
    """Steps after which Eden's rate starts to fall."""
    lr_epochs: PositiveFloat = 3.5
    """Epochs after which it starts to fall."""
    schedule_seconds: PositiveFloat = 600
    """Audio that counts as one step for Zipformer's regularisation schedules."""
    init: Path | None = None
    """A model directory or Hugging Face model to fine-tune. It sets the model, features and normaliser."""
    frozen_layers: NonNegativeInt = 0
    """So many of a pretrained encoder's lowest layers are not trained. Its front end never is."""
    cache: bool = True
    """Whether to keep what those compute in `data/cache`, if it takes less than half of the free space."""
    freeze: Annotated[tuple[str, ...], ScalarToList] = ()
    """Modules that are not trained, such as `encoder` or `encoder.stacks.0`."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the batches and the augmentation."""
    device: DeviceName = "auto"
    """`auto` is the GPU if there is one. Decoding runs there too."""
    gpus: PositiveInt = 1
    """Ranks on a machine, each with its own GPU. Without a GPU, they share the cores."""
    nodes: PositiveInt = 1
    """Machines that train together, each with `gpus` ranks. More than one needs Slurm."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it, and gives stage 7 the [default precision](transcribing.md#gpus)."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Whether to [compile the encoder](training.md#compilation). `auto` does on a GPU."""
    checkpoint_minutes: PositiveFloat = 10
    """A checkpoint is written at least this often, and after every epoch."""
    keep_epochs: PositiveInt = 10
    """How many epochs' checkpoints are kept, and so can be averaged."""

    def count_batches_per_step(self, world_size: int) -> int:
        """The number of batches, over all `world_size` ranks, whose gradients one optimizer step sums."""
        if self.total_batch_seconds is None:
            return world_size
        return round(self.total_batch_seconds / self.batch_seconds)

    @model_validator(mode="after")
    def _validate_total_batch(self) -> Self:
        if self.total_batch_seconds is None:
            return self
        if "batch_seconds" not in self.model_fields_set:
            raise ValueError("total_batch_seconds needs batch_seconds, the part of it that one rank computes at once")
        world_size = self.gpus * self.nodes
        batch_count = self.count_batches_per_step(world_size)
        if not math.isclose(batch_count * self.batch_seconds, self.total_batch_seconds):
            raise ValueError(
                f"total_batch_seconds ({self.total_batch_seconds:g}) must be a whole multiple of "
                f"batch_seconds ({self.batch_seconds:g})"
            )
        if batch_count < world_size:
            raise ValueError(
                f"total_batch_seconds gives {batch_count} batches in a step, for {world_size} ranks. "
                f"Lower batch_seconds to {self.total_batch_seconds / world_size:g}, or use fewer GPUs"
            )
        return self


class DecodeConfig(ConfigSection):
    methods: Annotated[tuple[str, ...], ScalarToList] = ()
    """By default `greedy`, `beam`, `beam-rescore` and `beam-lm` for each head; for CTC that needs k2, HLG."""
    baselines: PathTuple = ()
    """Model directories or Hugging Face models that are scored beside this one, as they are."""
    chunk_ms: Annotated[tuple[PositiveInt, ...], ScalarToList] = ()
    """A causal model also decodes as a stream with each of these chunks, by the best method that can."""
    beam: int = Field(default=8, ge=1, le=1024)
    """Hypotheses that a beam search keeps, and so the length of n-best lists."""
    hotwords: Path | None = None
    """Words and phrases to favour in beam search, one a line."""
    hotword_bonus: NonNegativeFloat = 0.6
    """Added to the log-probability for each of a hotword's first eight letters."""
    tune_minutes: PositiveFloat = 60
    """Weights are tuned on at most this much of dev."""
    lattice_beam: PositiveFloat = 8
    """Width of k2's lattices, in log-probability."""
    max_states: PositiveInt = 5000
    """States of an HLG search that are active in a frame."""
    paths: PositiveInt = 100
    """The length of a lattice's n-best list."""

    @field_validator("methods")
    @classmethod
    def _known(cls, methods: tuple[str, ...]) -> tuple[str, ...]:
        try:
            return tuple(dict.fromkeys(str(DecodingMethod.parse(name)) for name in methods))
        except UserError as error:
            raise ValueError(str(error)) from None


class ScoreConfig(ConfigSection):
    unit: Literal["word", "char", "mixed"] = "word"
    """What errors are counted in, for tuning too."""
    normalize: Literal["auto", "none", "basic", "upper", "english"] = "auto"
    """Applied to both sides. `auto` is `none`, or `basic` where `decode.baselines` or Whisper may write otherwise."""
    report_audio: bool = False
    """Whether `report.html` embeds the audio and spectrograms of the worst utterances."""


class Config(ConfigSection):
    name: Identifier = "default"
    """The experiment's folder under `exp/`; `--name` sets it."""
    corpus: CorpusConfig = Field(default_factory=CorpusConfig)
    features: FeaturesConfig = Field(default_factory=FeaturesConfig)
    tokens: TokensConfig = Field(default_factory=TokensConfig)
    lm: LmConfig = Field(default_factory=LmConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    augment: AugmentConfig = Field(default_factory=AugmentConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    decode: DecodeConfig = Field(default_factory=DecodeConfig)
    score: ScoreConfig = Field(default_factory=ScoreConfig)

    @property
    def methods(self) -> list[DecodingMethod]:
        """The decoding methods that stage 7 runs."""
        if self.decode.methods:
            return [DecodingMethod.parse(name) for name in self.decode.methods]
        plain = ("greedy", "beam", "beam-rescore", "beam-lm")
        searches: dict[str, tuple[str, ...]] = {
            "ctc": ("hlg", "hlg-nbest", "hlg-lattice") if self.training_needs_k2 else plain,
            "rnnt": plain,
            "attention": plain[:2] if self.model.attention.positions else plain,
        }
        if "attention" in self.model.heads and not self.training_needs_k2:
            searches["ctc"] += ("beam-attention",)
        return [DecodingMethod.parse(f"{head}-{search}") for head in self.model.heads for search in searches[head]]

    @property
    def score_normalizer(self) -> str:
        foreign = self.decode.baselines or ("attention" in self.model.heads and self.model.attention.positions)
        return self.score.normalize if self.score.normalize != "auto" else "basic" if foreign else "none"

    @property
    def inference_precision(self) -> str:
        return "auto" if self.train.precision == "auto" else "fp32"

    @property
    def optimizer(self) -> str:
        usual = "scaled-adam" if self.model.encoder == "zipformer" else "muon"
        return usual if self.train.optimizer == "auto" else self.train.optimizer

    @property
    def view_count(self) -> int:
        """How often an utterance is in its batch."""
        return 2 if self.loss.consistency_weight and "ctc" in self.model.heads else 1

    @property
    def training_needs_k2(self) -> bool:
        modified = self.loss.ctc_topology == "modified" and "ctc" in self.model.heads
        return self.tokens.unit == "phone" or modified

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if "JOB" in self.name:
            raise ValueError('name cannot contain "JOB", which launchers replace with a number')
        if not self.model.heads:
            raise ValueError("model.heads needs at least one of ctc, rnnt and attention")
        if self.train.init is None and (self.model.is_pretrained or not self.train.epochs):
            setting = f"model.encoder: {self.model.encoder}" if self.train.epochs else "train.epochs: 0"
            raise ValueError(f"{setting} needs train.init, such as openai/whisper-base or facebook/wav2vec2-base-960h")
        for chunk in self.decode.chunk_ms if self.train.init is None or self.model.model_fields_set else ():
            whole = "the attention head needs whole utterances" if self.model.heads == ("attention",) else None
            if problem := self.model.get_chunk_size_error(chunk) or whole:
                raise ValueError(f"decode.chunk_ms has {chunk}, in which the model cannot stream: {problem}")
        if self.model.is_pretrained and self.corpus.noise:
            raise ValueError("corpus.noise is mixed into fbank, which a pretrained encoder does not take. Remove it")
        if self.tokens.unit == "phone" and (self.tokens.lexicon is None or self.model.heads != ("ctc",)):
            raise ValueError("tokens.unit: phone needs tokens.lexicon, and model.heads: [ctc]")
        for method in self.methods:
            # The heads that train.init brings are known only once it has been read.
            lacking = [head for head in method.required_heads if head not in self.model.heads]
            if lacking and (self.train.init is None or "heads" in self.model.model_fields_set):
                raise ValueError(f"decode.methods has {method}, but model.heads lacks {lacking[0]}")
            if self.tokens.unit == "phone" and method.search != "hlg":
                raise ValueError(f"decode.methods has {method}, but only ctc-hlg methods can turn phones into words")
        if self.training_needs_k2 and self.loss.engine == "builtin":
            raise ValueError("phones and the modified CTC topology need loss.engine: k2")
        return self
