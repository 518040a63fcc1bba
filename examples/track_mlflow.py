"""Send a run's metrics to MLflow, in a local folder (pip install mlflow).

python examples/track_mlflow.py [STEPS] [FOLDER]
mlflow ui --backend-store-uri sqlite:///runs/tracked/mlflow.db
"""

import os
import re
import sys
import time
from pathlib import Path

import marl

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # Read when mlflow is imported.

from mlflow import MlflowClient
from mlflow.entities import Metric


class MLflow(marl.Hook):
    """It runs on rank 0 only. List it last, and it also gets the other hooks' metrics."""

    def __init__(self, folder, params=None):
        self.folder, self.params = Path(folder).absolute(), params or {}
        self.client = self.run_id = None

    def start(self, trainer):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.client = MlflowClient(f"sqlite:///{self.folder / 'mlflow.db'}")
        if self.run_id is None:
            self.run_id = self.client.create_run(experiment_id="0").info.run_id
            for name, value in self.params.items():
                self.client.log_param(self.run_id, name, value)
        self.client.update_run(self.run_id, status="RUNNING")

    def after_update(self, trainer, metrics):
        now = int(1000 * time.time())
        # MLflow takes few characters in a name, and at most 1,000 metrics in a call.
        points = [
            Metric(re.sub(r"[^\w/-]", "_", name), value, now, trainer.steps)
            for name, value in metrics.items()
        ]
        for first in range(0, len(points), 1000):
            self.client.log_batch(self.run_id, points[first : first + 1000])

    def close(self):
        if self.client and self.run_id:
            self.client.set_terminated(self.run_id)

    def state_dict(self):
        """So that a resume carries on in the same MLflow run."""
        return {"run_id": self.run_id}

    def load_state_dict(self, state):
        self.run_id = state["run_id"]


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    folder = Path(sys.argv[2] if len(sys.argv) > 2 else "runs/tracked")
    env, out = "fast/simple_spread-v4", folder / "run"
    hook = MLflow(str(folder), params={"env": env})
    # Run the script again, and the same run trains on.
    start = marl.Trainer.resume(out, hooks=[hook]) if out.exists() else None
    with start or marl.Trainer(env, hooks=[hook], out=out) as trainer:
        trainer.train(steps)
    history = hook.client.get_metric_history(hook.run_id, "policy/agent/return")
    print(f"MLflow has {len(history)} returns, the last {history[-1].value:.1f}")
