"""Stores reviews, their sampling frames and their labels. `app.reviews` is the workflow above it.

Labels count as people's feedback for measures, datasets and judges, but they are in no log.
"""
