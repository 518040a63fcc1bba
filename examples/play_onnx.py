"""Play Connect Four with an exported policy. This imports neither torch nor marl.

marl league fast/connect_four-v3 --out runs/four && marl export runs/four --out four.onnx
python examples/play_onnx.py four.onnx [GAMES]
"""

import json
import sys

import numpy as np
import onnxruntime
import pettingzoo

session = onnxruntime.InferenceSession(sys.argv[1])
state_size = json.loads(session.get_modelmeta().custom_metadata_map["state_size"])
env = pettingzoo.make("aec", "classic/connect_four-v3")

for game in range(int(sys.argv[2]) if len(sys.argv) > 2 else 1):
    env.reset(seed=game)
    states = {agent: np.zeros((1, state_size), np.float32) for agent in env.agents}
    # A greedy policy always plays the same game against itself, so vary the first move.
    moves = [game % 7]
    env.step(moves[0])
    while not any(env.terminations.values()):
        agent, obs = env.agent_selection, env.observe(env.agent_selection)
        # Each input has a first axis for the agents that decide together, here one.
        # The legal moves are among them, as "obs.action_mask".
        inputs = {f"obs.{key}": value[None] for key, value in obs.items()}
        if state_size:
            inputs["state"] = states[agent]
            action, states[agent] = session.run(["action", "next_state"], inputs)
        else:
            (action,) = session.run(["action"], inputs)
        moves.append(int(action[0]))
        env.step(moves[-1])
    print(moves)
