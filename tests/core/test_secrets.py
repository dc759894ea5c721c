"""Tokens and passwords are masked in commands and output, and nothing else is."""

import shlex

import pytest

from clipcheck.core.rank_states import raised_state
from clipcheck.core.secrets import masked, masked_command

SECRET = "n0t-a-real-s3cret"


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN={} python train.py",
        "env WANDB_API_KEY='{}' AWS_SECRET_ACCESS_KEY={} MY_SERVICE_KEY={} python train.py",
        "python train.py --hub_token {} --lr 1",
        "python train.py --hub-token={} --password '{} with spaces'",
        "python train.py logger.wandb.api_key={} +db.password={}",
        "python train.py --apiKey {} --use_auth_token {}",
        """python train.py --config '{{"report": {{"token": "{}"}}}}'""",
        "python train.py --data https://me:{}@example.org/data",
        "python train.py --data 'https://example.org/data?sv=1&sig={}'",
        "sh -c 'curl -H \"Authorization: Bearer {}\" example.org && python train.py'",
        "sh -c 'wandb login {} && python train.py'",
        "python login.py --token {} --again {}",
    ],
)
def test_a_secret_is_masked_as_words_as_a_line_and_inside_an_option(line):
    line = line.format(*[SECRET] * 3)
    for text in (masked(line), masked_command(shlex.split(line)), masked_command(["clipcheck", f"--run=one={line}"])):
        assert SECRET not in text and "spaces" not in text and ".py" in text
        assert masked(text) == text


@pytest.mark.parametrize("sign", "$<-")
@pytest.mark.parametrize("words", [["--password", "{}"], ["--password={}"], ["DB_PASSWORD={}"]])
def test_a_secret_may_begin_like_a_variable_a_placeholder_or_an_option(sign, words):
    command = [word.format(sign + SECRET) for word in words]
    assert SECRET not in masked_command(command) and SECRET not in masked(" ".join(command))


def test_a_token_is_known_by_its_prefix():
    assert masked(f"python train.py {'hf_' + 'a1' * 17}") == "python train.py REDACTED"


@pytest.mark.parametrize(
    "line",
    [
        "python hf_trainer.py --tokenizer gpt2 --max_tokens 512 --pad_token '<pad>' --eos_token EOS --start_token 5",
        "torchrun -m torchtitan.train --model.hf_assets_path assets --text_key content --use_auth_token True",
        "TOKENIZERS_PARALLELISM=false HF_TOKEN=$HF_TOKEN python train.py --token --lr 1 --url ssh://git@example.org/x",
        "KeyError: 'model.embed_tokens.weight'",
    ],
)
def test_what_is_no_secret_stays(line):
    assert (masked(line), masked_command(shlex.split(line))) == (line, shlex.join(shlex.split(line)))


def test_output_loses_the_secrets_of_the_command_and_of_the_environment(monkeypatch):
    assert masked(f"cannot log in with {SECRET}.", ["train", "--token", SECRET]) == "cannot log in with REDACTED."
    monkeypatch.setenv("SOME_KEY", SECRET)
    assert SECRET not in repr(raised_state(0, ValueError(f"bad {SECRET}"), f"in login({SECRET!r})"))
