"""The notes by which a task says where its splits came from. Run folders hold these very words."""

GIVEN = "The corpus names its own splits."
NOT_ITS_SPLITS = "'train' and 'val' are parts of this corpus, whatever the model was trained on."
