"""Random samples of what a judge has judged, which people label without seeing its verdicts.

This package is the workflow. `app.labels` stores the rows, since lower layers read the labels.
"""
