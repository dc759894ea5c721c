"""What training scripts ask of a GPU. Each function asserts what CUDA does, on every rank of a job."""

import copy
import io
import threading

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close


def _drawn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape)))


def _with_gradient(function, inputs):
    inputs = inputs.clone().requires_grad_()
    output = function(inputs)
    return output.cpu(), torch.autograd.grad(output.square().sum(), inputs)[0].cpu()


def autocast_casts():
    layer = nn.Linear(4, 4).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        hidden = layer(torch.ones(2, 4, device="cuda"))
        loss = F.cross_entropy(hidden, torch.tensor([0, 1], device="cuda"))
        results = [hidden, hidden @ hidden.float().T, hidden.softmax(-1), F.layer_norm(hidden, (4,)), loss]
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    assert [result.dtype for result in results] == [torch.bfloat16] * 2 + [torch.float32] * 3
    loss.backward()
    assert layer.weight.grad.dtype == torch.float32


def a_wrapper_around_a_function_of_torch_runs_once():
    backward, weight = torch.Tensor.backward, torch.ones((), device="cuda", requires_grad=True)
    torch.Tensor.backward = lambda loss, **options: backward(loss / 2, **options)
    try:
        weight.backward()
    finally:
        torch.Tensor.backward = backward
    assert weight.grad.item() == 0.5


def a_scaler_skips_the_overflows_of_a_fused_optimizer():
    layer = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**18)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(torch.ones(2, 4, device="cuda")).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.state[layer.weight]["step"].item()) == (2.0**17, 2)


def the_gpu_has_random_numbers_of_its_own():
    torch.manual_seed(0)
    on_host = torch.get_rng_state()
    first = torch.rand(8, device="cuda")
    with torch.random.fork_rng(devices=[0]):
        forked = torch.rand(8, device="cuda")
    assert torch.rand(8, device="cuda").equal(forked) and not forked.equal(first)
    assert torch.get_rng_state().equal(on_host)
    torch.cuda.manual_seed(0)
    assert torch.rand(8, device="cuda").equal(first)
    drawn = [torch.rand(8, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
    assert drawn[0].equal(drawn[1])


def shards_draw_other_numbers_and_replicas_the_same():
    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for placement, kinds in ((Shard(0), dist.get_world_size()), (Replicate(), 1)):
        tensor = distribute_tensor(torch.zeros(dist.get_world_size(), 8), mesh, [placement]).normal_()
        dist.all_gather_object(parts := [None] * dist.get_world_size(), str(tensor.to_local().tolist()))
        assert len(set(parts)) == kinds


def flash_attention_takes_sharded_heads():
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    heads = _drawn(2, dist.get_world_size(), 8, 16).bfloat16()

    def attend(tensor):
        return F.scaled_dot_product_attention(tensor, tensor, tensor, is_causal=True)

    def on_shards(tensor):
        whole = torch.distributed.tensor.DTensor.from_local(tensor, mesh, [Replicate()])
        return attend(whole.redistribute(placements=[Shard(1)])).full_tensor().float()

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
        got = _with_gradient(on_shards, heads.cuda())
    assert_close(got, _with_gradient(attend, heads.float()), atol=0.15, rtol=0.03, check_dtype=False)


def flex_attention_has_a_backward_pass():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads = _drawn(2, 4, 130, 16)
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 130, 130)
    flex = torch.compile(flex_attention)
    got = _with_gradient(lambda x: flex(x, x[:, :2], x[:, :2], block_mask=mask, enable_gqa=True), heads.cuda())
    options = {"is_causal": True, "enable_gqa": True}
    expected = _with_gradient(lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], **options), heads)
    assert_close(got, expected, atol=1e-3, rtol=1e-3)


def packed_sequences_attend_apart():
    from torch.nn.attention.varlen import varlen_attn

    tokens, ends = _drawn(10, 4, 16).half(), torch.tensor([0, 4, 10], dtype=torch.int32, device="cuda")

    def one_by_one(x):
        texts = [text.transpose(0, 1) for text in x.split([4, 6])]
        return torch.cat([F.scaled_dot_product_attention(t, t, t, is_causal=True).transpose(0, 1) for t in texts])

    got = _with_gradient(lambda x: varlen_attn(x, x, x, ends, ends, 6, 6, window_size=(-1, 0)), tokens.cuda())
    assert_close(got, _with_gradient(one_by_one, tokens.float()), atol=0.03, rtol=0.01, check_dtype=False)


def ddp_finds_unused_parameters():
    layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)]).cuda()
    layers.forward = lambda x: layers[int(dist.get_rank() == 0)](x)
    wrapped = nn.parallel.DistributedDataParallel(layers, device_ids=[0], find_unused_parameters=True)
    wrapped(torch.ones(1, 2, device="cuda")).sum().backward()
    share = 1 / dist.get_world_size()
    assert_close([layers[0].bias.grad[0].item(), layers[1].bias.grad[0].item()], [1 - share, share], atol=1e-6, rtol=0)
    assert layers[2].bias.grad is None


def sync_batch_norm_sees_every_rank():
    whole, weights = _drawn(2 * dist.get_world_size(), 3, 4), _drawn(3, 4)
    mine = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    on_host, on_gpus = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
    got = _with_gradient(lambda x: on_gpus(x) * weights.cuda(), whole[mine].cuda())
    expected = _with_gradient(lambda x: on_host(x) * weights, whole)
    assert_close(got, tuple(each[mine] for each in expected), atol=1e-4, rtol=1e-4)
    assert_close(on_gpus.running_var.cpu(), on_host.running_var)


def recurrent_layers_run():
    for layer in (nn.LSTM(4, 3, 2), nn.GRU(4, 3)):
        on_gpu = copy.deepcopy(layer).cuda()
        got = _with_gradient(lambda x, layer=on_gpu: layer(x)[0], _drawn(5, 2, 4).cuda())
        assert_close(got, _with_gradient(lambda x, layer=layer: layer(x)[0], _drawn(5, 2, 4)), atol=1e-3, rtol=1e-3)


def a_checkpoint_names_cuda_and_loads():
    weights, file = nn.Linear(2, 2).cuda().state_dict(), io.BytesIO()
    torch.save(weights, file)
    locations = []
    torch.load(io.BytesIO(file.getvalue()), lambda storage, location: locations.append(location) or storage)
    loaded = torch.load(io.BytesIO(file.getvalue()), "cuda")
    assert set(locations) == {"cuda:0"} and loaded["weight"].is_cuda and loaded["weight"].equal(weights["weight"])


def queries_and_threads_work():
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] >= 0 and torch.cuda.mem_get_info()[1] > 0
    assert torch.accelerator.max_memory_allocated() >= 0 and torch.cuda.get_device_properties(0).major >= 7
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
    thread.start()
    thread.join()
    assert made[0].is_cuda
    assert next(iter(torch.utils.data.DataLoader(torch.arange(4), 2, pin_memory=True))).is_pinned()
