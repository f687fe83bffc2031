# All of LibriSpeech, following the entry "zipformer + pruned stateless transducer + CTC", normal-scaled model, in
# icefall's egs/librispeech/ASR/RESULTS.md. Comments show the icefall option, or the file in icefall's zipformer/
# directory that hard-codes the value.
# docs/icefall.md lists the differences. This has not been run at full size.
name: 960h
corpus:
  train: [train-clean-100, train-clean-360, train-other-500] # --full-libri 1
  dev: [dev-clean, dev-other]
  test: [test-clean, test-other]
  noise: [musan] # --enable-musan
  extras: [lm]
features:
  speeds: [0.9, 1.0, 1.1] # --perturb-speed, of local/compute_fbank_librispeech.py
tokens:
  size: 500 # --bpe-model
lm:
  arpa: "{work}/download/lm/3-gram.pruned.1e-7.arpa.gz"
  rescore_arpa: "{work}/download/lm/4-gram.arpa.gz"
  text: ["{work}/download/lm/librispeech-lm-norm.txt.gz"] # For the -tokenlm and -neural methods.
  prune: [0, 0, 1]
model:
  preset: zipformer-m # The default sizes of train.py.
loss:
  rnnt_topology: regular # model.py
  ctc_weight: 0.2 # --ctc-loss-scale
  warmup_steps: 2000 # warm_step in train.py
augment: # asr_datamodule.py, with the defaults of Lhotse's SpecAugment.
  tempo: 0
  frequency_warp: 0
  time_warp: 80
  mask_probability: 0.9
  frequency_mask_bins: 27
  time_mask_frames: 100
train:
  epochs: 40 # --num-epochs
  total_batch_seconds: 4000 # --world-size 4, --max-duration 1000
  batch_seconds: 500 # Eight batches per step, so training is equivalent on 1, 2, 4 and 8 GPUs.
  max_seconds: 20 # remove_short_and_long_utt in train.py
  lr_epochs: 3.5 # --lr-epochs
  schedule_seconds: 600 # --ref-duration
  keep_epochs: 16 # --avg
decode:
  beam: 4 # --beam-size
