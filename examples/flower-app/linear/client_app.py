from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flforensics_flower import forensic_mod
from linear.task import fit, load_data, loss

app = ClientApp(mods=[forensic_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    x, y = load_data(seed=int(context.node_config["partition-id"]))
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    weights = fit(weights, x, y)
    metrics = MetricRecord({"num-examples": len(y), "train_loss": loss(weights, x, y)})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)
