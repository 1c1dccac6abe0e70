"""A model's own processor, for images alone. Importing this module loads neither torch nor transformers."""

import copy
import inspect
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autodeploy.model.vision.needs import NoImagesError, Spelling
from autodeploy.model.vision.pictures import Picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")

# A picture is processed between these two words, so that the model treats it as it would inside any prompt.
_BEFORE = "Before"
_AFTER = "After"

_STRIP_VALUES = 1 << 19  # So many fit a core's cache in float32.


@dataclass(frozen=True)
class ProcessorSpec:
    """It is plain data, so that another process can load the same processor."""

    folder: Path
    trust_remote_code: bool
    dtype: str  # Pixels are sent to the engine in the model's own.


class Processor:
    """Any thread may use it."""

    def __init__(self, spec: ProcessorSpec, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._dtype = spec.dtype
        self._tokenizing = threading.Lock()
        try:
            self._processor = _load(spec, tokenizer)
        except Exception as error:
            raise NoImagesError(explain(error, "its processor cannot be loaded")) from error
        self._options = _call_options(self._processor)

    @property
    def chat_template(self) -> str | None:
        """A model may keep the template that shows images with its processor, and not with its tokenizer."""
        template = self._processor.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def rounding_early(self) -> "Processor":
        """A copy that normalizes pixels in strips, and rounds each to the model's dtype at once.

        Most of a processor's time goes into touching fresh memory. This way no whole picture exists in float32.
        """
        import torch

        normalize = getattr(self._processor.image_processor, "rescale_and_normalize", None)
        if normalize is None:
            return self

        def normalize_and_round(images: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
            rounded = torch.empty(images.shape, dtype=getattr(torch, self._dtype))
            strips = 2 + images.numel() // _STRIP_VALUES  # Even the probe's small pictures are cut, so it checks that.
            for strip, target in zip(images.chunk(strips, -2), rounded.chunk(strips, -2), strict=True):
                target.copy_(normalize(strip, *arguments, **options))
            return rounded

        early = copy.copy(self)
        early._processor = copy.copy(self._processor)
        early._processor.image_processor = copy.copy(self._processor.image_processor)
        early._processor.image_processor.rescale_and_normalize = normalize_and_round
        return early

    def spellings(self) -> list[Spelling]:
        """One for each token that may stand for a picture."""
        markers = [getattr(self._processor, name, None) for name in ("image_token", "boi_token")]
        chat = self._chat_with_a_picture()
        added = sorted(self._processor.tokenizer.get_added_vocab(), key=len, reverse=True)
        spellings = []
        for marker in map(str, filter(None, markers)):
            before, found, after = chat.partition(marker)
            opening = next(filter(before.endswith, added), "") if found else ""
            closing = next(filter(after.startswith, added), "")
            spellings.append(Spelling(opening, marker, closing))
        return spellings

    def _chat_with_a_picture(self) -> str:
        parts = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
        messages = [{"role": "user", "content": parts}]
        render = self._processor.tokenizer.apply_chat_template
        try:
            return render(messages, chat_template=self.chat_template, tokenize=False)
        except Exception:  # There may be no template, and one for text alone can raise anything.
            return ""

    def __call__(self, text: str, images: Sequence["Image"]) -> tuple[str, dict[str, Any]]:
        """The text with its markers expanded, and the model's keywords."""
        import torch

        processor = copy.copy(self._processor)
        listener = _Listener(processor.tokenizer, self._tokenizing)
        processor.tokenizer = listener
        # Several are nested, or they would be taken for a batch. A processor for one picture may refuse that form.
        nested = list(images) if len(images) == 1 else [list(images)]
        inputs = processor(text=[text], images=nested, return_tensors="pt", **self._options)
        return listener.text, dict(inputs.to(getattr(torch, self._dtype)))

    def alone(self, spelling: Spelling, image: "Image") -> tuple[str, dict[str, Any]]:
        """What the marker expands to, and the keywords for a prompt with this image alone."""
        text, inputs = self(f"{_BEFORE}{spelling}{_AFTER}", [image])
        from_the_picture = text.partition(_BEFORE + spelling.opening)[2]
        return from_the_picture.rpartition(spelling.closing + _AFTER)[0], inputs

    def picture(self, spelling: Spelling, image_tokens: Collection[int], image: "Image", digest: bytes) -> Picture:
        text, inputs = self.alone(spelling, image)
        tokens = inputs["input_ids"][0].tolist()
        places = [index for index, token in enumerate(tokens) if token in image_tokens]
        if not places:
            raise ValueError("it gives no tokens")
        return Picture(digest, text, inputs, places[0], tokens[places[0] : places[-1] + 1])


class _Listener:
    """A tokenizer that notes the text which a processor gives it. Processors have no common way to return that."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", lock: threading.Lock) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._lock = lock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        # Padding one text does nothing, but would change the settings of a tokenizer that other threads use.
        with self._lock:
            return self._tokenizer(text, **options | {"padding": False, "verbose": False})


def explain(error: Exception, otherwise: str) -> str:
    if isinstance(error, ImportError) and "torchvision" in str(error).lower():
        return "its processor needs torchvision (pip install 'autodeploy-fx[vision]')"
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{otherwise} ({type(error).__name__}: {cause})"


def _call_options(processor: Any) -> dict[str, bool]:
    """A processor may list the tokens' types among its model's inputs, and still give them only when asked."""
    with suppress(AttributeError):  # Older ones list the inputs of the parts that were left out, too.
        if "mm_token_type_ids" in processor.model_input_names:
            return {"return_mm_token_type_ids": True}
    return {}


def _load(spec: ProcessorSpec, tokenizer: "PreTrainedTokenizerBase") -> Any:
    """AutoProcessor would insist on the parts for video and sound, which need further libraries."""
    import transformers
    from transformers import AutoConfig, ProcessorMixin
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, AutoProcessor, processor_class_from_name

    trust = {"trust_remote_code": spec.trust_remote_code}
    stored, _ = ProcessorMixin.get_processor_dict(spec.folder)
    if spec.trust_remote_code and "auto_map" in stored:
        return AutoProcessor.from_pretrained(spec.folder, **trust)
    name = stored.get("processor_class") or tokenizer.init_kwargs.get("processor_class")
    own_class = processor_class_from_name(name) if name else None
    own_class = own_class or PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(spec.folder, **trust))]

    accepted = inspect.signature(own_class.__init__).parameters
    options = {name: item for name, item in stored.items() if name in accepted}
    options |= dict.fromkeys(own_class.get_attributes())
    options["tokenizer"] = tokenizer
    options["image_processor"] = AutoImageProcessor.from_pretrained(spec.folder, **trust)
    if "video_processor" in options:
        with suppress(Exception):  # A few processors read its settings, and the others must not fail for want of it.
            options["video_processor"] = transformers.AutoVideoProcessor.from_pretrained(spec.folder, **trust)
    unchecked = type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**options)
