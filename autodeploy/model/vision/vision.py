"""The side of a model that sees: what the probe found, and the tower with its weights."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedModel

from autodeploy.configs.schema import Config
from autodeploy.core import disk_cache
from autodeploy.errors import AutoDeployError, CheckpointError
from autodeploy.model.calling import is_own_code
from autodeploy.model.checkpoint import Checkpoint, RandomWeights
from autodeploy.model.files import ModelFiles
from autodeploy.model.formats.config import read_quantization
from autodeploy.model.model_config import read_config
from autodeploy.model.skeleton import build_skeleton
from autodeploy.model.task import Task
from autodeploy.model.tokenizer import TokenizerSpec, load_tokenizer
from autodeploy.model.tracing.marks import Marks
from autodeploy.model.vision.door import Door, name_of
from autodeploy.model.vision.needs import MOST_PIXELS, Needs, NoImagesError
from autodeploy.model.vision.probe import probe
from autodeploy.model.vision.processor import CONFIG_FILES, Processor, ProcessorSpec, explain


class Vision:
    """Making one raises NoImagesError if the model's pictures cannot be served. It reads no weight."""

    def __init__(
        self,
        files: ModelFiles,
        skeleton: PreTrainedModel,
        tokenizer_spec: Callable[[], TokenizerSpec | None],
        config: Config,
    ) -> None:
        """`skeleton` is the one that is traced, which may be the decoder and its head alone."""
        self._files = files
        self._config = config
        self._skeleton = skeleton
        folder = files.with_the_tokenizer().folder
        if not any((folder / name).exists() for name in CONFIG_FILES):
            raise NoImagesError(f"it has no {CONFIG_FILES[0]}")
        if (tokenizer := tokenizer_spec()) is None:
            raise NoImagesError("skip_tokenizer_init is set")
        self._dtype = skeleton.get_input_embeddings().weight.dtype
        self.processor_spec = ProcessorSpec(folder, config.trust_remote_code, str(self._dtype).removeprefix("torch."))
        if is_own_code(skeleton):  # It may import anything, so no key could cover it.
            entry = self._probe(tokenizer)
        else:
            entry = disk_cache.cached("probes", self._key(tokenizer), lambda: self._probe(tokenizer))
        self.needs = Needs(**json.loads(entry))
        self.marks = Marks(self.needs.rope_axes, self.needs.deepstack)

    @cached_property
    def door(self) -> Door:
        config = self._config
        model_config = read_config(self._files, config.model_kwargs, config.trust_remote_code)
        options = self._dtype, config.trust_remote_code, AutoModelForImageTextToText
        return Door(build_skeleton(model_config, Task.GENERATE, *options))

    def weights(self, device: torch.device, files: ModelFiles | None = None) -> Callable[[str], Tensor | None]:
        """A function that reads the tower's weights, from the model's files or from others."""
        if files is None and self._config.load_format == "dummy":
            return RandomWeights(self.door.model, device, {}).read
        files = files or self._files
        quantization = read_quantization(files, self._config.model_kwargs)
        checkpoint = Checkpoint(self.door.model, files.weights(), device, quantization)
        checkpoint.require(self.needs.weights)
        return checkpoint.read

    def beside_the_tower(self, read: Callable[[str], Tensor], device: torch.device) -> Callable[[str], Tensor]:
        """Reads by the names of the image-text class. `read` goes by those of the traced one."""
        read_tower = self.weights(device)
        built = self.door.model.state_dict()
        whole_prefix = name_of(self.door.decoder, self.door.model)
        traced_prefix = name_of(self._skeleton.get_decoder(), self._skeleton)

        def read_any(name: str) -> Tensor:
            if name not in self.needs.weights:
                return read(name.replace(whole_prefix, traced_prefix, 1))
            stored = read_tower(name)
            return built[name] if stored is None else stored

        return read_any

    @cached_property
    def missing_weights(self) -> str | None:
        """Why the tower cannot be loaded. A fine-tune for text may have been saved without it."""
        try:
            self.weights(torch.device("cpu"))
        except CheckpointError:
            return "its weights lack the vision tower"
        return None

    def _probe(self, tokenizer: TokenizerSpec) -> bytes:
        try:
            processor = Processor(self.processor_spec, load_tokenizer(tokenizer))
            needs = probe(self.door, processor, self._config.multimodal_config.max_pixels or MOST_PIXELS)
        except NoImagesError:
            raise
        except AutoDeployError as error:
            raise NoImagesError(str(error).rstrip(".")) from error
        except Exception as error:
            raise NoImagesError(explain(error, "transformers fails on a dummy picture")) from error
        if type(self.door.decoder) is not type(self._skeleton.get_decoder()):
            raise NoImagesError("it has one decoder for text and another for pictures")
        if max(needs.image_tokens) >= self._skeleton.config.get_text_config(decoder=True).vocab_size:
            raise NoImagesError("its image token is outside its vocabulary")
        return json.dumps(asdict(needs)).encode()

    def _key(self, tokenizer: TokenizerSpec) -> str:
        folder = self.processor_spec.folder
        paths = [*Path(__file__).parent.glob("*.py"), self._files.folder / "config.json"]
        paths += [folder / name for name in CONFIG_FILES]
        paths += [*tokenizer.folder.glob("*token*.json"), *folder.glob("chat_template.*")]
        texts = [path.read_bytes().decode("latin-1") for path in sorted(paths) if path.exists()]
        libraries = torch.__version__, transformers.__version__, bool(find_spec("torchvision"))
        settings = self.processor_spec.dtype, self._config.multimodal_config.max_pixels, self._config.model_kwargs
        return json.dumps([libraries, settings], default=str) + "\0".join(texts)
