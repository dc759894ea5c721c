model:
  model_path: model
  ops_implementation: # the others are GPU kernels
    attn_implementation: sdpa
    moe_implementation: eager
    cross_entropy_loss_implementation: eager
    rms_norm_implementation: eager
    swiglu_mlp_implementation: eager
    rotary_pos_emb_implementation: eager
    load_balancing_loss_implementation: eager
data:
  train_path: texts
  data_type: plaintext
  text_keys: text
  max_seq_len: 32
  dataloader:
    num_workers: 1
train:
  dyn_bsz: false
  micro_batch_size: 1
  global_batch_size: 4
  max_steps: 8
  optimizer:
    lr: 1.0e-3
    max_grad_norm: 0.25
