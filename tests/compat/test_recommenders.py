"""Recommenders and knowledge graph models, each through its package's own interface."""

import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from task import twin_tasks, with_and_without_fuse
from twins import assert_same, ids_for, sgd, train_both
from workers import on_ranks

import shardemb


@functools.cache
def recbole_maker(name):
    from recbole.config import Config
    from recbole.data import create_dataset
    from recbole.utils import get_model

    lines = ["user_id:token\titem_id:token\ttimestamp:float"]
    lines += [f"{user}\t{(5 * user + 3 * n) % 13}\t{n}" for user in range(12) for n in range(5)]
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.argv", ["recbole"]):
        (Path(folder) / "made").mkdir()
        (Path(folder) / "made/made.inter").write_text("\n".join(lines))
        options = {"data_path": folder, "use_gpu": False, "MAX_ITEM_LIST_LENGTH": 4}
        options |= {"load_col": None, "embedding_size": 8, "hidden_size": 8, "inner_size": 12}
        options |= {"train_neg_sample_args": None} if name == "SASRec" else {}
        # RecBole sets CUDA_VISIBLE_DEVICES.
        with mock.patch.dict(os.environ):
            config = Config(name, "made", config_dict=options)
        # Importing its models turns anomaly mode on, which would last into later tests.
        torch.autograd.set_detect_anomaly(False)
        return functools.partial(get_model(name), config, create_dataset(config))


def interactions(ids):
    batch = {"user_id": ids[:, 0], "item_id": ids[:, 1], "neg_item_id": ids[:, 2]}
    return batch | {"item_id_list": ids.clamp(min=1), "item_length": 1 + ids[:, 3] % 4}


@pytest.mark.parametrize("name", ["SASRec", "LightGCN", "BPR"])
@with_and_without_fuse
@on_ranks(2, kernels=["cpu"])
def test_recbole(on, name, sharding, fuse):
    def loss(model, ids):
        return model.calculate_loss(interactions(ids)).sum()

    tasks = twin_tasks(on, recbole_maker(name), loss, sharding, fuse)
    train_both(on, *tasks)
    with torch.no_grad():
        batch = interactions(ids_for(on, on.rank, 9))
        torch.testing.assert_close(*(task.model.full_sort_predict(batch) for task in tasks))


@with_and_without_fuse
@on_ranks(2, kernels=["cpu"])
def test_deepfm_with_its_list_of_penalised_weights(on, sharding, fuse):
    with mock.patch("threading.Thread"):  # in which its import would ask the internet for updates
        from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat
        from deepctr_torch.models import DeepFM

    def make():
        columns = [SparseFeat("user", 12, 4), SparseFeat("item", 12, 4), DenseFeat("age")]
        columns.append(VarLenSparseFeat(SparseFeat("tags", 12, 4), maxlen=3))
        penalties = {"l2_reg_linear": 0.1, "l2_reg_embedding": 0.1}
        return DeepFM(columns, columns, dnn_hidden_units=[8], init_std=0.1, **penalties)

    def loss(model, ids):
        chances = model(torch.cat([ids[:, :3], ids[:, 1:]], 1).float())
        penalty = model.get_regularization_loss().sum()
        return F.binary_cross_entropy(chances, ids[:, :1] % 2.0) + penalty

    train_both(on, *twin_tasks(on, make, loss, sharding, fuse))


@pytest.mark.parametrize("name", ["TransE", "DistMult", "RotatE"])
@with_and_without_fuse
@on_ranks(2, kernels=["cpu"])
def test_pykeen_with_its_constraints_after_each_step(on, name, sharding, fuse, tmp_path):
    with mock.patch.dict(os.environ, PYSTOW_HOME=str(tmp_path)):
        from pykeen import models
        from pykeen.triples import TriplesFactory

    def make():
        triples = np.array([[f"e{n}", f"r{n}", f"e{(n + 1) % 12}"] for n in range(12)])
        factory = TriplesFactory.from_labeled_triples(triples)
        return getattr(models, name)(triples_factory=factory, embedding_dim=6, random_seed=0)

    def loss(model, ids):
        return F.softplus(model.score_hrt(ids[:, 1:]) - model.score_hrt(ids[:, :3])).mean()

    def optimizer(task):
        made = sgd(task)
        made.register_step_post_hook(lambda *_: task.model.post_parameter_update())
        return made

    tasks = twin_tasks(on, make, loss, sharding, fuse)
    train_both(on, *tasks, optimizer)
    pairs = ids_for(on, on.rank, 9)[:, :2]
    torch.testing.assert_close(*(task.model.score_t(pairs) for task in tasks))
    for task in tasks:
        torch.manual_seed(1)
        task.model.entity_representations[0].reset_parameters()
    assert_same(*tasks)


def torchrec_tables(rows, device=None):
    import torchrec

    configs = [torchrec.EmbeddingBagConfig(rows, 8, key, feature_names=[key]) for key in "ab"]
    return torchrec.EmbeddingBagCollection(configs, device=device)


@with_and_without_fuse
@on_ranks(2, kernels=["cpu"])
def test_torchrecs_dlrm(on, sharding, fuse):
    from torchrec import KeyedJaggedTensor
    from torchrec.models.dlrm import DLRM

    def loss(model, ids):
        lengths = torch.tensor([1, 3]).repeat_interleave(len(ids))
        sparse = KeyedJaggedTensor(["a", "b"], ids.flatten(), lengths=lengths)
        return F.binary_cross_entropy_with_logits(model(ids / 12, sparse), ids[:, :1] % 2.0)

    def make():
        return DLRM(torchrec_tables(12), 4, [8], [6, 1])

    train_both(on, *twin_tasks(on, make, loss, sharding, fuse))


@on_ranks(2, kernels=["cpu"])
def test_torchrecs_tables_on_the_meta_device_get_its_own_initial_values(on):
    tables = shardemb.parallelize(torchrec_tables(1000, torch.device("meta")), "row")
    tables.reset_parameters()
    for values in shardemb.full_state_dict(tables).values():
        assert values.std().item() == pytest.approx(0.018, abs=0.001)
