"""Images as the compiler sees them: more inputs for the graph, and the tower's memory."""

import logging
from functools import cached_property

from autodeploy.configs.schema import Config
from autodeploy.core.providers import Limits
from autodeploy.images.prompts import ImageFacts
from autodeploy.images.provider import ImageInputs
from autodeploy.images.tower import KEPT_ROW_BYTES, Tower
from autodeploy.model.source import Source
from autodeploy.model.tracing import marks
from autodeploy.model.vision.vision import Vision
from autodeploy.transforms import insert_image_inputs as insert
from autodeploy.transforms.program import ExtraMemory, Program

log = logging.getLogger("autodeploy")


class Images:
    def __init__(self, vision: Vision, program: Program, config: Config) -> None:
        """`program` is as it was traced, with its marks."""
        self.programs: list[Program] = []
        self.vision = vision
        self._needs = vision.needs
        self._device = program.device
        self._dtype = program.dtype
        self._max_num_tokens = config.max_num_tokens
        self._most_blocks = config.multimodal_config.max_images_per_step
        marked = {node.args[1]: node for node in program.calls(marks.mark)}
        insert.image_rows(program, marked[marks.EMBEDDINGS], self._provider)
        for layer in range(self._needs.deepstack):
            insert.added_rows(program, marked[marks.after_layer(layer)], 1 + layer, self._provider)
        if self._needs.rope_axes:
            insert.rope_positions(program, marked[marks.ROPE_POSITIONS], self._provider)
        marks.remove_marks(program.graph)

    def attach(self, program: Program) -> None:
        if self._needs.bidirectional_layers:
            insert.bidirectional_blocks(program, self._needs.bidirectional_layers, self._most_blocks, self._provider)

    def memory(self, program: Program) -> ExtraMemory:
        needs = self._needs
        bytes_per_token = (1 + needs.deepstack) * needs.width * self._dtype.itemsize
        # The largest picture's rows are held twice while they are put together, beside the graph's inputs.
        tokens = self._max_num_tokens + 2 * min(needs.most_tokens, program.max_seq_len)
        return ExtraMemory(needs.weight_bytes, needs.working_bytes + KEPT_ROW_BYTES + tokens * bytes_per_token)

    @cached_property
    def tower(self) -> Tower:
        tower = Tower(self.vision, self._device)
        if not self.vision.missing_weights:  # If they are missing, the intake refuses every picture.
            tower.load(self.vision.weights(self._device))
        return tower

    def _provider(self, limits: Limits) -> ImageInputs:
        return ImageInputs(self.tower, self._needs, self._dtype, self._most_blocks, limits)


def image_facts(source: Source, config: Config) -> ImageFacts | str:
    """What an intake needs for images, or why the model takes none. It may download the weights."""
    vision = source.vision
    cause = vision.missing_weights if vision else source.no_images
    if vision and not cause:
        return ImageFacts(vision.needs, vision.processor_spec, config.multimodal_config, bool(config.chat_template))
    if source.is_image_text and config.multimodal_config.max_images:
        log.warning("%s serves only text, since %s.", source.files.name, cause)
    return str(cause)


def images_of(program: Program) -> Images | None:
    return next((extension for extension in program.extensions if isinstance(extension, Images)), None)
