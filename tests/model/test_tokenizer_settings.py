import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from autodeploy import ConfigError
from autodeploy.configs.layers import load_config
from autodeploy.model.files import ModelFiles
from autodeploy.model.tokenizer import load_tokenizer, tokenizer_spec


@pytest.fixture
def load(tmp_path):
    """The tokenizer of a model that has none of its own."""
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ 'own' }}").save_pretrained(tmp_path / "lent")

    def load(template, **settings):
        (tmp_path / "chat.jinja").write_bytes(template)
        (tmp_path / "my.yaml").write_text("tokenizer: lent\nchat_template: chat.jinja")
        config = load_config("any", tmp_path / "my.yaml", settings)
        return load_tokenizer(tokenizer_spec(ModelFiles("any", tmp_path, None), config))

    return load


def test_another_tokenizer_and_a_template_as_windows_saves_it(load):
    tokenizer = load("{{ messages[0].content }}\r\n!".encode("utf-8-sig"))
    assert tokenizer.encode("b") == [1]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi\n!"


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (b"\n{% if %}", {}, r"my\.yaml:2: .*Jinja at its line 2"),
        (b"", {}, "no Jinja in it"),
        ("{{ 1 }}".encode("utf-16"), {}, "not UTF-8"),
        (b"", {"chat_template": "absent.jinja"}, "No such file"),
        (b"", {"skip_tokenizer_init": True}, "no use"),
    ],
)
def test_a_bad_template_stops_the_start(load, template, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(template, **settings)
