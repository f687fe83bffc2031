# All of LibriSpeech with CR-CTC (arXiv 2410.05101), following the entry "zipformer + pruned-transducer w/ CR-CTC",
# large-scale model, in icefall's egs/librispeech/ASR/RESULTS.md. Comments show the icefall option.
# docs/icefall.md lists the differences. This has not been run at full size.
base: 960h.yaml
name: 960h-cr-ctc
model:
  preset: zipformer-l # --num-encoder-layers, --feedforward-dim, --encoder-dim, --encoder-unmasked-dim
loss:
  ctc_weight: 0.1 # --ctc-loss-scale
  consistency_weight: 0.2 # --cr-loss-scale 0.02, divided by ctc_weight
augment: # --time-mask-ratio 2.5
  time_masks: 25
  time_mask_share: 0.375
train:
  epochs: 50 # --num-epochs
  total_batch_seconds: 2800 # --world-size 2, --max-duration 1400. Both count an utterance once, not per view.
  batch_seconds: 350 # Eight batches per step, so training is equivalent on 1, 2, 4 and 8 GPUs.
  keep_epochs: 26 # --avg
