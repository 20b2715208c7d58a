"""Let a small language model schedule a matmul. It needs: pip install transformers"""

import argparse

import gymnasium as gym
from transformers import AutoModelForCausalLM, AutoTokenizer

import mlir_rl

NEW_TOKENS, TURNS = 24, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub's name for it, or a folder")
name = parser.parse_args().model
tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def reply(observation, choices=None):
    """With `choices`, the model can only write one of those."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": observation}],
        add_generation_prompt=True,
        return_tensors="pt",
        truncation=True,
        max_length=model.config.max_position_embeddings - NEW_TOKENS,
    )
    start, end = prompt.input_ids.shape[1], tokenizer.eos_token_id
    spelled = [[*tokenizer.encode(each, add_special_tokens=False), end] for each in choices or ()]

    def allowed(_, tokens):
        so_far = tokens[start:].tolist()
        return [each[len(so_far)] for each in spelled if each[: len(so_far)] == so_far]

    limits = {"max_new_tokens": NEW_TOKENS, "prefix_allowed_tokens_fn": allowed if choices else None}
    tokens = model.generate(**prompt, **limits, do_sample=False, eos_token_id=end, pad_token_id=end)
    return tokenizer.decode(tokens[0, start:], skip_special_tokens=True).strip()


program = mlir_rl.from_einsum("ik,kj->ij", {"i": 96, "k": 200, "j": 160})
with gym.make("mlir_rl:MlirRL-Text-v1", files=[program]) as env:
    (observation, info), terminated, is_rambling, turn = env.reset(), False, False, 0
    while not terminated:
        action = reply(observation, info["legal_moves"] if is_rambling else None) if turn < TURNS else "stop"
        observation, reward, terminated, truncated, info = env.step(action)
        print(f"{action!r}: {'refused' if info['illegal_action'] else 'accepted'}")
        is_rambling, turn = is_rambling or info["illegal_action"], turn + 1

assert info["status"] == "ok", info["detail"]
print(f"{info['speedup']:.1f} times as fast as the root, with {info['schedule']}")
