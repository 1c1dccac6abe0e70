from transformers import AutoConfig

from autodeploy.model.files import locate
from autodeploy.model.task import Task, read_task


def test_an_image_text_class_that_is_offered_as_automodel_too_generates(tmp_path):
    own_code = dict.fromkeys(["AutoModel", "AutoModelForCausalLM"], "modeling.OwnForConditionalGeneration")
    config = AutoConfig.for_model("qwen3_vl", architectures=["OwnForConditionalGeneration"], auto_map=own_code)
    config.save_pretrained(tmp_path)
    assert read_task(locate(str(tmp_path), None, with_code=False), config) is Task.GENERATE
