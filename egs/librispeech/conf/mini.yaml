# Mini LibriSpeech: five hours of training speech. The dev set is held out from train by speaker.
# The model and training settings are the defaults for a corpus of this size.
name: mini
corpus:
  train: [train-clean-5]
  test: [dev-clean-2]
  dev_share: 0.05
decode:
  beam: 16
