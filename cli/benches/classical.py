"""Dedalus beside `raphson solve`, at equal error: `python classical.py RAPHSON CASES`.

CASES holds each problem as NAME.pde, and its reference values as NAME.csv.
"""

import json
import logging
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dedalus.public as d3  # type: ignore[import-not-found, import-untyped, unused-ignore]
import numpy as np

# The reference values lie at multiples of this time.
INTERVAL = 0.005


@dataclass
class Case:
    name: str
    equation: str
    initial_condition: Any
    target_error: float
    mode_counts: list[int]
    dealias: float = 1.5


CASES = [
    # The solution is odd, so a periodic one is zero at the ends.
    Case(
        "burgers_shock",
        "dt(u) - 0.01/pi*dx(dx(u)) = -u*dx(u)",
        lambda x: -np.sin(np.pi * x),
        1e-6,
        [1536, 2048, 3072],
    ),
    Case(
        "kdv",
        "dt(u) + 0.0025*dx(dx(dx(u))) = -u*dx(u)",
        lambda x: np.cos(np.pi * x),
        1e-6,
        [128, 192],
    ),
    Case(
        "allen_cahn",
        "dt(u) - 1e-4*dx(dx(u)) - 5*u = -5*u**3",
        lambda x: x**2 * np.cos(np.pi * x),
        2e-5,
        [512, 1024, 2048],
        dealias=2,
    ),
]


def run_dedalus(
    case: Case, reference: Any, modes: int, substeps: int
) -> tuple[float, float]:
    """The seconds spent in time steps alone, and the relative L2 error."""
    coordinate = d3.Coordinate("x")
    distributor = d3.Distributor(coordinate, dtype=np.float64)
    basis = d3.RealFourier(coordinate, size=modes, bounds=(-1, 1), dealias=case.dealias)
    u = distributor.Field(name="u", bases=basis)
    names = {"u": u, "pi": np.pi, "dx": lambda f: d3.Differentiate(f, coordinate)}
    problem = d3.IVP([u], namespace=names)
    problem.add_equation(case.equation)
    solver = problem.build_solver(d3.RK443)
    u["g"] = case.initial_condition(distributor.local_grid(basis))
    seconds = 0.0
    squared_error = 0.0
    for index in range(round(1 / INTERVAL) + 1):
        x, _, expected = reference[np.isclose(reference[:, 1], index * INTERVAL)].T
        fourier_basis = np.exp(1j * np.pi * np.outer(x + 1, np.arange(modes // 2)))
        values = (fourier_basis @ (u["c"][::2] + 1j * u["c"][1::2])).real
        squared_error += np.sum((values - expected) ** 2)
        start = time.perf_counter()
        for _ in range(substeps if index * INTERVAL < 1 else 0):
            solver.step(INTERVAL / substeps)
        seconds += time.perf_counter() - start
    return seconds, float(np.sqrt(squared_error) / np.linalg.norm(reference[:, 2]))


def find_cheapest_run(case: Case, reference: Any) -> str:
    """The first run to reach the error, with the steps doubled while that helps."""
    for modes in case.mode_counts:
        previous_error = np.inf
        for substeps in (1, 2, 4, 8, 16, 32, 64):
            seconds, error = run_dedalus(case, reference, modes, substeps)
            if error <= case.target_error:
                steps = round(substeps / INTERVAL)
                return f"{modes} modes, {steps} steps | {error:.1e} | {seconds:.2f}"
            if error > previous_error / 2:
                break
            previous_error = error if np.isfinite(error) else np.inf
    return "not reached | |"


def main(raphson: str, cases: str) -> None:
    logging.disable(logging.INFO)
    print("| problem | Dedalus | error | s | raphson's error | s |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        problem_path = Path(cases, f"{case.name}.pde")
        table_path = Path(cases, f"{case.name}.csv")
        reference = np.loadtxt(table_path, delimiter=",", skiprows=1)
        command = [raphson, "solve", str(problem_path), "--json", "--threads", "1"]
        command += ["--tol", str(case.target_error), "--reference", str(table_path)]
        report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        error = report["reference"]["u"]["rel_l2"]
        baseline = find_cheapest_run(case, reference)
        print(f"| {case.name} | {baseline} | {error:.1e} | {report['seconds']:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
