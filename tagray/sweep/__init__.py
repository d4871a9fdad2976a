"""Studies: planning them, running them on Ray, and mirroring them to MLflow."""

import os

# Ray and MLflow report to outside hosts by default, and read these switches when imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
)
# By default, MLflow keeps retrying a dead server for minutes, and prints two links per run.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")  # Several lines a second while workers queue.
if not os.environ.get("RAY_ADDRESS"):
    # Keeps a local Ray on loopback. It would otherwise ask for the route to a public DNS server.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
