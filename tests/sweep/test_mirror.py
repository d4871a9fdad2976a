import socket
from dataclasses import replace

import pytest
import sqlalchemy
from helpers import mlflow_runs, small_study, toy_graph, train_here
from mlflow import MlflowClient

from tagray.report.page import with_page
from tagray.sweep.mirror import Mirror
from tagray.sweep.tracking import tracking_uri
from tagray.training import loop


def sync(results, store):
    mirror = Mirror(store, results.manifest)
    mirror.finish(results)
    return mirror.mlflow


def test_runs_carry_their_record_under_a_parent_per_grid_point(lm):
    results, store = train_here(small_study("gcn", lm, settings={"lr": [0.01, 0.1]}, seeds=[0, 1]))
    mirror, client = sync(with_page(results), store), MlflowClient(tracking_uri())
    children, parents = mlflow_runs()
    assert f"/#/experiments/{parents[0].info.experiment_id}/runs?" in mirror.url
    assert (len(children), len(parents)) == (4, 2)
    lr_of_parent = {parent.info.run_id: parent.data.params["lr"] for parent in parents}
    for run in children:
        record = store.record(run.data.tags["tagray.run_id"])
        assert lr_of_parent[run.data.tags["mlflow.parentRunId"]] == str(record.spec.params["lr"])
        assert (run.data.params["seed"], run.info.status) == (str(record.spec.seed), "FINISHED")
        assert run.data.metrics["test_accuracy"] == record.scores["test_accuracy"]
        assert run.data.metrics["seconds"] == record.costs.seconds
        assert run.data.tags["tagray.data_fingerprint"] == record.spec.graph
        assert run.data.tags["version.torch"] == record.versions["torch"]
        curve = [m.value for m in client.get_metric_history(run.info.run_id, "curve/val_loss")]
        assert curve == store.outputs(record.spec.run_id)["curve.val_loss"].tolist()
        won = record.spec.run_id in set(results.winners["run_id"])
        assert len(client.list_artifacts(run.info.run_id, "model")) == 3 * won  # With the words.
    for parent in parents:
        own = results.runs[results.runs["tuned"] == f"lr={parent.data.params['lr']}"]
        for name in ("test_accuracy", "ratio_all/test_accuracy"):
            assert parent.data.metrics[name] == pytest.approx(own["test_accuracy"].mean())
            assert parent.data.metrics[f"{name}_std"] == pytest.approx(own["test_accuracy"].std())
    [report] = client.search_runs([mirror.id], "run_name LIKE 'Report%'")
    [page] = client.list_artifacts(report.info.run_id)
    assert (store.root / "reports" / page.path).exists()


def test_crashes_retries_and_extensions_leave_each_run_once(lm, monkeypatch):
    study = small_study("mlp", lm)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "fit", None)
        sync(*train_here(study))
    [failed], _ = mlflow_runs()
    assert failed.info.status == "FAILED"

    extended = train_here(replace(study, seeds=[0, 1]))
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "set_terminated", None)
        with pytest.raises(TypeError):
            sync(*extended)
    sync(*extended)
    sync(*extended)
    children, parents = mlflow_runs()
    assert ([run.info.status for run in children], len(parents)) == (["FINISHED"] * 2, 1)
    assert not any(run.data.tags.get("tagray.error") for run in children)
    history = MlflowClient(tracking_uri()).get_metric_history(failed.info.run_id, "curve/val_loss")
    assert len(history) == 12


def test_a_narrower_study_of_the_same_name_leaves_the_parents_means_whole(lm):
    results, store = train_here(small_study("mlp", lm, seeds=[0, 1], ratios=[0.1, 0.6]))
    sync(results, store)
    sync(*train_here(small_study("mlp", lm, ratios=[0.1])))
    _, [parent] = mlflow_runs()
    expected = results.runs.query("ratio == 0.6")["test_accuracy"].mean()
    assert (parent.data.metrics["seeds"], parent.data.metrics["test_accuracy"]) == (2, expected)


def test_a_server_that_is_down_loses_nothing_and_shows_no_password(lm, monkeypatch, capsys):
    results, store = train_here(small_study("mlp", lm))
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert not Mirror(store, results.manifest).try_finish(results)
    message = capsys.readouterr().err
    assert "tagray sync" in message
    assert "secret" not in message
    sync(results, store)
    assert len(mlflow_runs()[0]) == 1


def test_a_crash_while_the_database_is_created_leaves_no_half_built_one(lm):
    def crash(connection, cursor, statement, *_):
        if "CREATE TABLE jobs" in statement:  # A migration that MLflow cannot do twice.
            raise KeyboardInterrupt

    trained, hook = train_here(small_study("mlp", lm)), (sqlalchemy.Engine, "after_cursor_execute")
    sqlalchemy.event.listen(*hook, crash)
    try:
        with pytest.raises(KeyboardInterrupt):
            sync(*trained)
    finally:
        sqlalchemy.event.remove(*hook, crash)
    sync(*trained)
    assert len(mlflow_runs()[0]) == 1


def test_a_second_store_with_the_same_run_under_another_name_adds_only_what_is_new(lm):
    sync(*train_here(small_study("mlp", lm)))
    renamed = replace(toy_graph(), name="renamed")
    sync(*train_here(small_study("mlp", lm, renamed, seeds=[0, 1], out="second")))
    client, (children, _) = MlflowClient(tracking_uri()), mlflow_runs()
    curves = [client.get_metric_history(run.info.run_id, "curve/val_loss") for run in children]
    assert list(map(len, curves)) == [12, 12]
