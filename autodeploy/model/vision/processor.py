"""A model's own processor, for images alone. Importing this module loads neither torch nor transformers."""

import copy
import inspect
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autodeploy.model.vision.needs import NoImagesError
from autodeploy.model.vision.pictures import Picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")

# A picture is processed between these two words, so that the model treats it as it would inside any prompt.
_BEFORE = "Before"
_AFTER = "After"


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

    @property
    def chat_template(self) -> str | None:
        """A model may keep the template that shows images with its processor, and not with its tokenizer."""
        template = self._processor.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def marker_candidates(self) -> list[str]:
        tokens = [getattr(self._processor, name, None) for name in ("image_token", "boi_token")]
        return [str(token) for token in tokens if token]

    def __call__(self, text: str, images: Sequence["Image"]) -> tuple[str, dict[str, Any]]:
        """The text with its markers expanded, and the model's keywords."""
        import torch

        processor = copy.copy(self._processor)
        listener = _Listener(processor.tokenizer, self._tokenizing)
        processor.tokenizer = listener
        inputs = processor(text=[text], images=[list(images)], return_tensors="pt")
        return listener.text, dict(inputs.to(getattr(torch, self._dtype)))

    def alone(self, marker: str, image: "Image") -> tuple[str, dict[str, Any]]:
        """What the marker expands to, and the keywords for a prompt with this image alone."""
        text, inputs = self(f"{_BEFORE}{marker}{_AFTER}", [image])
        return text.partition(_BEFORE)[2].rpartition(_AFTER)[0], inputs

    def picture(self, marker: str, image_tokens: Collection[int], image: "Image", digest: bytes) -> Picture:
        text, inputs = self.alone(marker, image)
        tokens = inputs["input_ids"][0].tolist()
        places = [index for index, token in enumerate(tokens) if token in image_tokens]
        if not places:
            raise ValueError("it gives no tokens")
        return Picture(digest, text, inputs, places[0], tokens[places[0] : places[-1] + 1])


class _Listener:
    """A tokenizer that notes the text which a processor gives it. Processors have no common way to return that."""

    def __init__(self, tokenizer: Any, lock: threading.Lock) -> None:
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


def _load(spec: ProcessorSpec, tokenizer: "PreTrainedTokenizerBase") -> Any:
    """AutoProcessor would also load the parts for video and sound, which need further libraries."""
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
    unchecked = type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**options)
