"""Every table and job kind has an erasure policy, and each table's schema supports its policy."""

import app.tables  # noqa: F401
from app.db.lifecycles import Lifecycle
from app.db.tables import metadata
from app.followers import FOLLOWERS
from app.privacy.policies import JOB_POLICIES, TABLE_POLICIES, list_table_policies
from app.privacy.rebuild import REBUILT_FOLLOWERS
from app.worker import JOB_KINDS

WORKSPACE_LIFECYCLES = [Lifecycle.DERIVED, Lifecycle.RECORDED, Lifecycle.SNAPSHOT]


def list_tables(*lifecycles):
    return {policy.table for policy in list_table_policies(*lifecycles)}


def list_cascading_parents(table):
    foreign_keys = table.foreign_key_constraints
    return {key.referred_table for key in foreign_keys if key.ondelete == "CASCADE"}


def test_every_table_with_tenant_data_has_exactly_one_policy():
    names = [policy.table.name for policy in TABLE_POLICIES]
    assert sorted([*names, "workers"]) == sorted(metadata.tables)


def test_every_workspace_table_has_the_column_and_the_index_that_erasure_uses():
    for table in list_tables(*WORKSPACE_LIFECYCLES, Lifecycle.TOMBSTONE):
        assert "workspace" in table.c, table.name
    for policy in list_table_policies(*WORKSPACE_LIFECYCLES):
        indexes = (*policy.table.indexes, *policy.table.constraints)
        leading_columns = [index.columns.keys()[:2] for index in indexes]
        if policy.is_deleted_by_thread:
            assert ["workspace", "thread_id"] in leading_columns, policy.table.name
    assert all(policy.select_tenant_rows for policy in list_table_policies(Lifecycle.SNAPSHOT))


def test_every_other_table_is_deleted_by_a_foreign_key():
    erased_tables = list_tables(*WORKSPACE_LIFECYCLES, Lifecycle.TOMBSTONE, Lifecycle.CASCADED)
    for table in list_tables(Lifecycle.CASCADED):
        assert list_cascading_parents(table) & erased_tables, table.name
    for table in list_tables(Lifecycle.TENANT) - {metadata.tables["tenants"]}:
        assert list_cascading_parents(table) & list_tables(Lifecycle.TENANT), table.name
        assert not {"workspace", "thread_id"} & set(table.c.keys()), table.name


def test_every_job_kind_has_exactly_one_policy():
    assert sorted(policy.kind for policy in JOB_POLICIES) == sorted(kind.name for kind in JOB_KINDS)


def test_a_rebuild_runs_every_follower_that_calls_no_judge_after_its_upstream():
    assert [follower.name for follower in FOLLOWERS if follower not in REBUILT_FOLLOWERS] == [
        "rules"
    ]
    for index, follower in enumerate(REBUILT_FOLLOWERS):
        assert follower.upstream in (None, *REBUILT_FOLLOWERS[:index])
