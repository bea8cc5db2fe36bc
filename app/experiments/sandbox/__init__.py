"""The child processes in which `model` candidates run, one per tenant and set of artifact types.

artifactr registers artifact classes by name for the whole process, so two tenants' classes cannot
share one. A child makes no network calls: its parent sends each model request for it.
"""
