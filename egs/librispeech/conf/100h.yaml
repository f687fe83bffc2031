# train-clean-100. icefall publishes no Zipformer result for it, so this is the command of 960h.yaml with
# --full-libri 0. It has not been run at full size.
base: 960h.yaml
name: 100h
corpus:
  train: [train-clean-100]
