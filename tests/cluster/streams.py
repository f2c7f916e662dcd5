from tests.kit import stream_digest


def digest_while(dataset, epoch, event=lambda: None):
    """The digest of an epoch, in which `event` happens after the third batch."""

    def batches():
        dataset.set_epoch(epoch)
        for number, batch in enumerate(dataset):
            yield batch
            if number == 2:
                event()

    return stream_digest(batches())
