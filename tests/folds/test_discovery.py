import pytest
import torch.distributed as dist

from partition import PreloadedDataset, partition
from support.internals import pretend_memory
from support.ranks import failure, on_ranks

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4"}
SLURM = {"SLURM_PROCID": "4", "SLURM_STEP_NUM_TASKS": "5"}


@pytest.fixture
def launch(monkeypatch):
    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return launch


@pytest.mark.parametrize(
    ("variables", "seat"),
    [
        ({}, (0, 1)),
        (SLURM, (4, 5)),
        (SLURM | MPICH, (3, 4)),
        (SLURM | MPICH | OPEN_MPI, (2, 3)),
        (SLURM | MPICH | OPEN_MPI | TORCHRUN, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),  # sbatch without srun
    ],
)
def test_the_first_launcher_that_answers_gives_the_rank(launch, variables, seat):
    launch(variables)
    assert (partition(9).rank, partition(9).world_size) == seat
    assert partition(9, rank=6, world_size=7).rank == 6


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "1"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"} | SLURM, "RANK is not"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK='one' is not an integer"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "outside a world"),
    ],
)
def test_half_a_pair_or_a_malformed_value_is_an_error(launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        partition(9)


def test_slurm_says_how_many_ranks_share_this_node(launch, monkeypatch):
    def refusal():
        with pytest.raises(MemoryError) as error:
            PreloadedDataset(range(50_000), lambda row: bytes(10_000))
        return str(error.value)

    pretend_memory(monkeypatch, 40 * 10**6)
    launch(SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_NODEID": "1"})
    assert "for the 2 ranks on this machine" in refusal()
    launch({"SLURM_NODEID": "2"})
    assert "ranks on this machine" not in refusal()


def seats(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    whole, part = partition(9), partition(9, process_group=groups[rank % 2])
    refusal = failure(partition, 9, process_group=groups[1 - rank % 2])
    return (whole.rank, whole.world_size), (part.rank, part.world_size), refusal


def test_a_process_group_gives_the_rank():
    for rank, (whole, part, refusal) in enumerate(on_ranks(4, seats)):
        assert (whole, part) == ((rank, 4), (rank // 2, 2))
        assert "not a member" in refusal
