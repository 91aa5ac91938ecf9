-- The tables under the views. They are private. upgrade.py says how to change them.
--
-- Each process numbers its own records, sites, frames and so on. Ingest adds
-- process * 10^12 to every column named id, *_id or *_ids, so one column is enough to join on.
-- There are no primary keys: they double the cost of ingest and speed up no query.

CREATE SCHEMA raw;

-- Every format keeps this table and its first column, so any release can tell what it has.
CREATE TABLE raw.run (
    format_version INTEGER, written_by VARCHAR, name VARCHAR, started TIMESTAMP,
    summarised_batch BIGINT DEFAULT 0, -- retention has been through the batches up to this one
    continues VARCHAR
);

CREATE TABLE raw.processes (
    process INTEGER, uid VARCHAR, host VARCHAR, pid INTEGER, rank INTEGER, role VARCHAR,
    trial VARCHAR, world_size INTEGER, command VARCHAR, probe VARCHAR, python VARCHAR,
    torch VARCHAR, budget BIGINT, launched_as VARCHAR,
    stderr VARCHAR, -- equal for processes whose notices reach the same reader
    started TIMESTAMP, ended TIMESTAMP, state VARCHAR, failure VARCHAR,
    -- Watermarks, committed with the rows that they cover.
    next_record BIGINT, next_event BIGINT, last_step BIGINT, lost_events BIGINT, last_batch BIGINT,
    thinned_steps BIGINT DEFAULT 0, -- those that no longer have a row in raw.steps
    open_suspicion BIGINT, -- as the process numbers them
    seconds DOUBLE, tracer_seconds DOUBLE -- since tracing began, and the tracer's estimate of its part
);

CREATE TABLE raw.gaps (
    process INTEGER, first_id BIGINT, last_id BIGINT, first_step BIGINT, last_step BIGINT,
    reason VARCHAR,
    after_id BIGINT -- of a summarised stretch: where the kept records before it end
);

-- From the record ring. `batch` numbers the run's batches as they arrive, from any process.

CREATE TABLE raw.ops (
    id BIGINT, step BIGINT, site_id BIGINT, layout_id BIGINT, node_id BIGINT, output INTEGER,
    has_nan BOOLEAN, has_inf BOOLEAN, born_nan BOOLEAN, born_inf BOOLEAN,
    nan_count BIGINT, inf_count BIGINT, min DOUBLE, max DOUBLE, mean DOUBLE, norm DOUBLE,
    input0_id BIGINT, input1_id BIGINT, input2_id BIGINT, input3_id BIGINT,
    batch BIGINT -- 0 for a birth that was put back from evidence, and is in a summary too
);
CREATE TABLE raw.more_inputs (owner_id BIGINT, position INTEGER, target_id BIGINT, batch BIGINT);

CREATE TABLE raw.nodes (
    id BIGINT, step BIGINT, site_id BIGINT, forward_id BIGINT, parameter_id BIGINT,
    input0_id BIGINT, input1_id BIGINT, input2_id BIGINT, input3_id BIGINT, batch BIGINT
);
CREATE TABLE raw.more_links (owner_id BIGINT, position INTEGER, target_id BIGINT, batch BIGINT);

CREATE TABLE raw.gradients (
    id BIGINT, step BIGINT, parameter_id BIGINT,
    weight_norm DOUBLE, weight_nan_count BIGINT, weight_inf_count BIGINT,
    grad_norm DOUBLE, grad_nan_count BIGINT, grad_inf_count BIGINT,
    clipped_norm DOUBLE, clipped_nan_count BIGINT, clipped_inf_count BIGINT, batch BIGINT
);

CREATE TABLE raw.steps (
    id BIGINT, step BIGINT, site_id BIGINT, loss DOUBLE, learning_rate DOUBLE, time TIMESTAMP,
    skipped BOOLEAN, global_step BIGINT, epoch BIGINT, training_iteration BIGINT, timesteps BIGINT,
    batch BIGINT, optimizer_id BIGINT, optimizer_step BIGINT
);

-- What is left of the rows that retention has deleted from raw.ops.
CREATE TABLE raw.summaries (
    site_id BIGINT, output INTEGER,
    layout_id BIGINT, -- only in the optimizer, where one site serves every parameter
    first_step BIGINT, last_step BIGINT, count BIGINT, means BIGINT, -- how many had a mean
    min DOUBLE, max DOUBLE, mean DOUBLE, norm DOUBLE, nan_count BIGINT, inf_count BIGINT,
    non_finite BIGINT, births BIGINT, nan_births BIGINT
);

-- From the evidence ring: what records refer to.

CREATE TABLE raw.frames (
    id BIGINT, file VARCHAR, line INTEGER, function VARCHAR, source VARCHAR,
    first_column INTEGER, end_column INTEGER, is_user BOOLEAN
);
CREATE TABLE raw.sites (
    id BIGINT, phase VARCHAR, op VARCHAR, node VARCHAR, forward_op VARCHAR,
    model VARCHAR, module VARCHAR, name VARCHAR,
    frame_id BIGINT, -- the source location
    library_frame_id BIGINT, -- the line that called torch, if that was not the location
    via VARCHAR, -- the function of torch's that was called, or else a library's
    region VARCHAR, -- the function that torch.compile made it from
    stack_ids BIGINT[] -- innermost first
);
CREATE TABLE raw.layouts (id BIGINT, shape BIGINT[], dtype VARCHAR, device VARCHAR);
CREATE TABLE raw.parameters (
    id BIGINT, model VARCHAR, name VARCHAR, shape BIGINT[], dtype VARCHAR, elements BIGINT
);
CREATE TABLE raw.optimizers (id BIGINT, kind VARCHAR, name VARCHAR);
CREATE TABLE raw.hyperparameters (
    optimizer_id BIGINT, param_group INTEGER, step BIGINT, site_id BIGINT, parameter_ids BIGINT[],
    details JSON
);

-- From the evidence ring: what the diagnosis is made of. It stands without the record ring.

CREATE TABLE raw.incidents (
    id BIGINT, kind VARCHAR, step BIGINT, site_id BIGINT, next_record_id BIGINT, time TIMESTAMP,
    message VARCHAR, details JSON
);
-- An incident whose outcome was not known yet. It stands if the process was killed while it was open.
CREATE TABLE raw.suspicions (
    id BIGINT, kind VARCHAR, step BIGINT, site_id BIGINT, next_record_id BIGINT, time TIMESTAMP,
    message VARCHAR, details JSON
);
CREATE TABLE raw.replays (incident_id BIGINT, details JSON);
CREATE TABLE raw.inquiries (finding_id BIGINT, details JSON);
CREATE TABLE raw.outliers (site_id BIGINT, step BIGINT, details JSON);
CREATE TABLE raw.endings (
    site_id BIGINT, step BIGINT, time TIMESTAMP, op VARCHAR, message VARCHAR
);
CREATE TABLE raw.warnings (
    id BIGINT, code VARCHAR, step BIGINT, site_id BIGINT, message VARCHAR, details JSON
);
-- A non-finite value on its way to another process. It is numbered with incidents and warnings.
CREATE TABLE raw.handoffs (
    id BIGINT, how VARCHAR, step BIGINT, site_id BIGINT, time DOUBLE, digest VARCHAR, dtype VARCHAR
);
-- The births that reached an incident, a warning or a handoff, each with its path.
CREATE TABLE raw.causes (
    finding_id BIGINT, birth_id BIGINT, op_ids BIGINT[], site_ids BIGINT[], steps BIGINT[],
    inferred BOOLEAN[], edition INTEGER DEFAULT 0
);
CREATE TABLE raw.births (
    id BIGINT, step BIGINT, site_id BIGINT, kind VARCHAR, provenance VARCHAR,
    created_id BIGINT, -- orders births: uninitialised memory is older than its discovery
    input_ids BIGINT[], details JSON
);
CREATE TABLE raw.operands (birth_id BIGINT, packed_call BLOB, not_kept VARCHAR);
-- What became of the non-finite values born at a site.
CREATE TABLE raw.fates (birth_site_id BIGINT, fate VARCHAR, site_id BIGINT);
CREATE TABLE raw.unwatched (id BIGINT, what VARCHAR, hides_harm BOOLEAN);
