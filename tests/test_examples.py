import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import command

pytestmark = pytest.mark.slow

CLONE = Path(__file__).parent.parent
EXAMPLES = CLONE / "examples"
WITH_TESTS_OF_THEIR_OWN = ("clone_policy", "grpo", "language_model", "maskable_ppo", "my_agent")


def run(name, folder, *arguments):
    line = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    finished = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("name", sorted({each.stem for each in EXAMPLES.glob("*.py")} - {*WITH_TESTS_OF_THEIR_OWN}))
def test_the_example_runs_and_its_own_checks_hold(name, tmp_path):
    assert run(name, tmp_path)


def test_maskable_ppo_trains_and_is_evaluated(tmp_path, matmul_file, capsys, monkeypatch):
    """The tutorial's test does the same for `my_agent.py`."""
    run("maskable_ppo", tmp_path, "--steps", 1024)
    monkeypatch.chdir(tmp_path)
    alone = ("--measurements", 2, "--without", "baselines", "pytorch")
    printed = command(capsys, "evaluate", f"{EXAMPLES}/maskable_ppo.py:play", "--files", matmul_file, *alone)
    assert "Failures: subject 0" in printed


def test_a_policy_is_cloned_from_the_repositorys_measurements(tmp_path, capsys):
    command(capsys, "dataset", tmp_path / "episodes", "--from", CLONE / "measurements", "--episodes", 40)
    assert run("clone_policy", tmp_path, "episodes", "--updates", 50).count("times as fast") == 3


def test_a_language_model_finishes_an_episode(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    AutoModelForCausalLM.from_pretrained(name).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(name, chat_template="{{ messages[0].content }}\n").save_pretrained(tmp_path)
    printed = run("language_model", tmp_path, "--model", tmp_path)
    assert "accepted" in printed and "times as fast" in printed


def test_trls_trainer_takes_the_environment(tmp_path):
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", chat_template=qwen3_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"})
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=len(tokenizer), num_attention_heads=1, head_dim=8, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(tmp_path)
    assert "rewards/Scheduling" in run("grpo", tmp_path, "--model", tmp_path, "--steps", 1, "--tokens", 4)

    rollout = runpy.run_path(str(EXAMPLES / "grpo.py"))["Scheduling"]()
    assert "Legal moves" in rollout.reset(seed=0, prompt=[])
    assert "refused" in rollout.transform("faster, please")
    assert "speedup of 1.00" in rollout.transform("v1")
    assert (rollout.transform("stop"), rollout.get_reward()) == ("The episode is over.", -0.05)
