# Every rank holds the whole model.
strategy: ddp
