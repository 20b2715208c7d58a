"""Fit the shipped cost model to the train split of every archive."""

import argparse
import re
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm, trange

from measurements.collect import archives
from mlir_rl.agent.agent import Agent, load_agent
from mlir_rl.agent.checkpoint import SHIPPED
from mlir_rl.agent.cost_model import CostNetwork, Fitting, Timings
from mlir_rl.cost.model import SHIPPED_PATH
from mlir_rl.env.actions import menu_of
from mlir_rl.env.simulator import MACHINES
from mlir_rl.ir.program import Program
from mlir_rl.ir.screening import Generated
from mlir_rl.machine import Machine, Target
from mlir_rl.measure.archive import Record
from mlir_rl.registry import presets
from mlir_rl.schedule.schedule import Plan
from mlir_rl.search.driver import known_plans

_REHEARSED, _RISING_STEPS = 20, 50


def timings_of(record: Record, machine: Machine) -> Timings:
    known = known_plans(Program.from_text(Generated(record.code), name=record.name), list(record.times_ns.items()))
    return Timings.of([(plan.state, ns) for plan, ns in known], Target(machine, record.threads))


def released_agent() -> Agent:
    """Its cost model learned from 36,000 measurements on an AMD Zen 5, which no archive holds."""
    return load_agent(SHIPPED, menu_of(presets()["MlirRL-v0"], 1)).on(MACHINES["zen5"])


def rehearsal(record: Record, agent: Agent) -> Timings:
    """What the released model says of its own policy's schedules, so that the new one knows that CPU too."""
    root = Plan.of(Program.from_text(Generated(record.code), name=record.name))
    plans = {plan.schedule: plan for plan in agent.samples(root, record.threads, _REHEARSED, 0)}.values()
    timed = [(plan.state, round(agent.cycles(plan.state, record.threads))) for plan in plans]
    return Timings.of(timed, Target(agent.machine, record.threads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="of the CPUs' names")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--weight-decay", type=float, default=0.3)
    parser.add_argument("--out", type=Path, default=SHIPPED_PATH)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    chosen = (archive for archive in archives() if re.search(options.only, archive.machine.key))
    records = [(each, archive.machine) for archive in chosen for each in archive.records if each.split == "train"]
    programs = [timings_of(*pair) for pair in tqdm(records, "Reading", leave=False)]
    released = released_agent()
    programs += [rehearsal(record, released) for record, _ in tqdm(records[::4], "Rehearsing", leave=False)]
    torch.manual_seed(0)
    fitting = Fitting(network := CostNetwork(), options.weight_decay)
    for step in trange(options.steps, desc="Fitting", leave=False):
        fitting.step(programs, options.lr * min(step / _RISING_STEPS, 1 - step / options.steps))
    np.savez(options.out, *network.model.parameters)


if __name__ == "__main__":
    main()
