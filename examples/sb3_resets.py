"""Give sb3-contrib's RecurrentPPO `resets`, and time `learn` on CartPole beside the unchanged policy.

Its update calls the LSTM a step at a time whenever an episode starts within a batch, which is nearly always.
It needs: pip install sb3-contrib
"""

import argparse
import time
from contextlib import nullcontext
from typing import Any

import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from torch import Tensor

import ostinato

ENVIRONMENTS, ROLLOUT = 8, 128


class PolicyWithResets(RecurrentActorCriticPolicy):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ostinato.accelerate(self)

    @staticmethod
    def _process_sequence(features: Tensor, states: Any, episode_starts: Tensor, lstm: Any) -> tuple[Tensor, Any]:
        """The rows come one sequence after another."""
        sequences = states[0].shape[1]
        x, resets = features.reshape(sequences, -1, lstm.input_size), episode_starts.reshape(sequences, -1)
        y, states = lstm(x.transpose(0, 1), states, resets=resets.T)
        return y.transpose(0, 1).flatten(0, 1), states


def learn(policy: Any, updates: int, seed: int) -> tuple[float, list[float]]:
    """The seconds of `learn`, and the mean length of the last episodes after each update."""
    model = RecurrentPPO(policy, make_vec_env("CartPole-v1", ENVIRONMENTS, seed), n_steps=ROLLOUT, seed=seed)
    start, curve = time.perf_counter(), []
    for _ in range(updates):
        model.learn(ENVIRONMENTS * ROLLOUT, reset_num_timesteps=False)
        curve.append(torch.tensor([float(episode["l"]) for episode in model.ep_info_buffer]).mean().item())
    return time.perf_counter() - start, curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=8, help="default 8")
    if (updates := parser.parse_args().updates) < 1:
        parser.error("--updates must be positive")
    ways = {
        "torch.nn": (RecurrentActorCriticPolicy, nullcontext),
        "enable": (RecurrentActorCriticPolicy, ostinato.enable),
        "resets": (PolicyWithResets, nullcontext),
    }
    times = []
    for name, (policy, setting) in ways.items():
        with setting():
            learn(policy, 1, seed=1)  # first calls compile
            seconds, curve = learn(policy, updates, seed=0)
        times.append(seconds)
        lengths = " ".join(f"{length:.1f}" for length in curve)
        print(f"{name:8} {seconds:6.2f} s, {times[0] / seconds:.2f}x as fast; episode lengths {lengths}")


if __name__ == "__main__":
    main()
