"""A check is a fold over the record, with no clock and no network: the same live and offline."""
