from horovod._roundel import flag as flag
