step_scheduler:
  global_batch_size: 8
  local_batch_size: 2
  max_steps: 8
  num_epochs: 1
dist_env:
  backend: nccl
model:
  _target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: model
checkpoint:
  enabled: false
distributed:
  strategy: fsdp2
  tp_size: 1
loss_fn:
  _target_: nemo_automodel.components.loss.masked_ce.MaskedCrossEntropy
dataset:
  _target_: nemo_automodel.components.datasets.llm.mock.build_unpacked_dataset
  num_sentences: 128
dataloader:
  _target_: torchdata.stateful_dataloader.StatefulDataLoader
  collate_fn: nemo_automodel.components.datasets.utils.default_collater
  shuffle: false
clip_grad_norm:
  max_norm: 0.25
optimizer:
  _target_: torch.optim.AdamW
  lr: 1.0e-3
