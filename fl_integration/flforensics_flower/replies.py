"""Reading an update from a reply's records. The mod and the strategy read alike."""

import math

from flwr.app import MetricRecord, RecordDict
from flwr.common import Code
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord, recorddict_to_fitres

from flforensics.aggregation.updates import Update
from flforensics.errors import InputError
from flforensics.records.base import Reason, RefusedError
from flforensics.records.checks import require
from flforensics.records.registry import Plan
from flforensics_flower import secagg
from flforensics_flower.arrays import model_of

# The charter names the metrics, so that a server cannot ask one client for another number.
WEIGHT_SETTING, LOSS_SETTING = "flf.weight_key", "flf.loss_key"
API_SETTING, LEGACY = "flf.api", "legacy"
LEGACY_WEIGHT_KEY = "num_examples"
USUAL_LOSS_KEYS = ("train_loss", "train-loss", "loss")


def only_metrics(content: RecordDict) -> MetricRecord:
    records = list(content.metric_records.values())
    require(len(records) <= 1, "the reply has more than one MetricRecord", Reason.EXTRA_RECORDS)
    require(len(records) == 1, "the reply has no MetricRecord", Reason.MISSING_METRIC)
    return records[0]


def weight_of(metrics: MetricRecord, key: str) -> float:
    weight = metrics.get(key)
    if weight is None:
        raise RefusedError(Reason.MISSING_METRIC, f"the reply has no metric {key!r}")
    if isinstance(weight, list) or not math.isfinite(weight):
        raise RefusedError(Reason.BAD_SAMPLE_COUNT, f"{key!r} is not one finite number")
    return weight


def read_update(client: str, content: RecordDict, plan: Plan) -> tuple[Update, MetricRecord]:
    """Raises if there is nothing to commit to. Whether it fits the model is judged later."""
    require(not secagg.is_in(content), secagg.WHY, Reason.MALFORMED)
    if plan.setting(API_SETTING) == LEGACY:
        content = _from_legacy(content)
    arrays = list(content.array_records.values())
    require(len(arrays) <= 1, "the reply has more than one ArrayRecord", Reason.EXTRA_RECORDS)
    require(bool(arrays and arrays[0]), "the reply has no arrays", Reason.EMPTY_REPLY)
    metrics = only_metrics(content)
    samples = weight_of(metrics, plan.setting(WEIGHT_SETTING) or "")
    loss_key = plan.setting(LOSS_SETTING)
    loss_keys = USUAL_LOSS_KEYS if loss_key is None else (loss_key,)
    loss = next((v for k in loss_keys if isinstance(v := metrics.get(k), int | float)), None)
    require(loss is None or math.isfinite(loss), f"the loss is {loss}", Reason.NON_FINITE)
    try:
        return Update(client, model_of(arrays[0]), samples, loss), metrics
    except InputError as error:
        raise RefusedError(Reason.MALFORMED, str(error)) from error


def _from_legacy(content: RecordDict) -> RecordDict:
    """Through Flower's own conversion, so that we judge what the strategy will be given."""
    try:
        result = recorddict_to_fitres(content, keep_input=True)
    except (KeyError, TypeError, ValueError) as error:
        raise RefusedError(Reason.MALFORMED, f"the reply is not a FitRes: {error!r}") from error
    status = result.status
    require(status.code is Code.OK, f"{status.code.name}: {status.message}", Reason.ERROR_REPLY)
    require(bool(result.parameters.tensors), "the reply has no arrays", Reason.EMPTY_REPLY)
    whole = isinstance(result.num_examples, int)
    require(whole, "num_examples is not an integer", Reason.BAD_SAMPLE_COUNT)
    metrics = MetricRecord()
    for key, value in result.metrics.items():
        if isinstance(value, int | float):
            metrics[key] = int(value) if isinstance(value, bool) else value
    metrics[LEGACY_WEIGHT_KEY] = result.num_examples
    arrays = parameters_to_arrayrecord(result.parameters, keep_input=True)
    return RecordDict({"arrays": arrays, "metrics": metrics})
