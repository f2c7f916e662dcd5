"""`loader-server init`: recognise how a folder of data is laid out, and write a first config for it."""
