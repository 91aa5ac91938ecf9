-- The stable interface. docs/sql.md describes every column, and a test holds the two together.
-- An upgrade runs this over an older file's views, and leaves alone any that a user has added.

-- `--trial` sets this variable. Without it, as in any other client, the views show every trial.
CREATE OR REPLACE MACRO raw.is_shown(trial) AS
getvariable('nandbg_trial') IS NULL OR trial = getvariable('nandbg_trial');

CREATE OR REPLACE VIEW processes AS
SELECT process, host, pid, rank, role, trial, command, probe, python, torch, started, ended, state,
    failure
FROM raw.processes WHERE raw.is_shown(trial);

CREATE OR REPLACE VIEW run AS
SELECT name, started, format_version, written_by,
    (SELECT CASE WHEN bool_or(state = 'running') THEN 'running'
                 WHEN first(state ORDER BY role != 'main', process) = 'killed' THEN 'killed'
                 ELSE 'finished' END FROM processes) AS state,
    (SELECT coalesce(max(kept + thinned_steps), 0)
     FROM (SELECT id // 1000000000000 AS process, count(DISTINCT step) AS kept
           FROM raw.steps GROUP BY 1)
     JOIN raw.processes USING (process) WHERE raw.is_shown(trial)) AS steps,
    continues
FROM raw.run;

CREATE OR REPLACE VIEW sites AS
SELECT s.id AS site, s.phase, s.op, s.node, s.forward_op, s.model, s.module, s.name,
    f.file, f.line, f.source, f.function, s.via, s.region, p.rank, p.process, p.trial
FROM raw.sites s
LEFT JOIN raw.frames f ON f.id = s.frame_id
JOIN processes p ON p.process = s.id // 1000000000000;

CREATE OR REPLACE VIEW stacks AS
SELECT s.site, s.depth, f.file, f.line, f.function, f.source, f.is_user
FROM (SELECT id AS site, unnest(stack_ids) AS frame_id, unnest(range(len(stack_ids))) AS depth
      FROM raw.sites) s
JOIN raw.frames f ON f.id = s.frame_id;

CREATE OR REPLACE VIEW ops AS
SELECT o.id, o.step, s.phase, s.op, s.node, s.module, s.file, s.line,
    s.rank, l.shape, l.dtype, l.device, o.has_nan, o.has_inf,
    o.born_nan OR o.born_inf AS is_birth, o.nan_count, o.inf_count, o.min, o.max, o.mean, o.norm,
    o.born_nan, o.born_inf, s.source, s.model, s.name, o.output, o.node_id, o.site_id AS site,
    (o.id // 1000000000000)::INTEGER AS process, s.trial
FROM raw.ops o
LEFT JOIN sites s ON s.site = o.site_id
LEFT JOIN raw.layouts l ON l.id = o.layout_id
WHERE raw.is_shown(s.trial);

CREATE OR REPLACE VIEW edges AS
SELECT input0_id AS producer, id AS consumer, 0 AS position FROM raw.ops WHERE input0_id IS NOT NULL
UNION ALL SELECT input1_id, id, 1 FROM raw.ops WHERE input1_id IS NOT NULL
UNION ALL SELECT input2_id, id, 2 FROM raw.ops WHERE input2_id IS NOT NULL
UNION ALL SELECT input3_id, id, 3 FROM raw.ops WHERE input3_id IS NOT NULL
UNION ALL SELECT target_id, owner_id, position FROM raw.more_inputs;

CREATE OR REPLACE VIEW nodes AS
SELECT n.id, n.step, s.node AS name, s.forward_op, n.forward_id, p.name AS parameter,
    coalesce(p.model, s.model) AS model, s.module, s.file, s.line, s.source, s.rank,
    n.site_id AS site, s.process, s.trial
FROM raw.nodes n
LEFT JOIN sites s ON s.site = n.site_id
LEFT JOIN raw.parameters p ON p.id = n.parameter_id
WHERE raw.is_shown(s.trial);

CREATE OR REPLACE VIEW node_edges AS
SELECT id AS node, input0_id AS next_node, 0 AS position FROM raw.nodes WHERE input0_id IS NOT NULL
UNION ALL SELECT id, input1_id, 1 FROM raw.nodes WHERE input1_id IS NOT NULL
UNION ALL SELECT id, input2_id, 2 FROM raw.nodes WHERE input2_id IS NOT NULL
UNION ALL SELECT id, input3_id, 3 FROM raw.nodes WHERE input3_id IS NOT NULL
UNION ALL SELECT owner_id, target_id, position FROM raw.more_links;

CREATE OR REPLACE VIEW gradients AS
SELECT g.step, p.name, p.model, g.grad_norm, g.grad_nan_count, g.grad_inf_count,
    g.clipped_norm, g.clipped_nan_count, g.clipped_inf_count,
    g.weight_norm, g.weight_nan_count, g.weight_inf_count,
    p.shape, p.dtype, p.elements, r.rank, r.process, r.trial, g.id
FROM raw.gradients g
LEFT JOIN raw.parameters p ON p.id = g.parameter_id
JOIN processes r ON r.process = g.id // 1000000000000;

CREATE OR REPLACE VIEW steps AS
SELECT t.step, t.loss, t.learning_rate, t.time, t.skipped, s.name AS optimizer, s.file, s.line,
    t.global_step, t.epoch, t.training_iteration, t.timesteps, s.rank, s.process, s.trial,
    o.name AS optimizer_name, t.optimizer_step
FROM raw.steps t
LEFT JOIN sites s ON s.site = t.site_id
LEFT JOIN raw.optimizers o ON o.id = t.optimizer_id
WHERE raw.is_shown(s.trial);

CREATE OR REPLACE VIEW hyperparameters AS
SELECT h.step, o.kind AS optimizer, o.name AS optimizer_name, h.param_group,
    (h.details->>'lr')::DOUBLE AS learning_rate, (h.details->>'momentum')::DOUBLE AS momentum,
    (h.details->>'beta2')::DOUBLE AS beta2, (h.details->>'eps')::DOUBLE AS eps,
    (h.details->>'weight_decay')::DOUBLE AS weight_decay, p.rank, p.process, p.trial
FROM raw.hyperparameters h
LEFT JOIN raw.optimizers o ON o.id = h.optimizer_id
JOIN processes p ON p.process = h.optimizer_id // 1000000000000;

CREATE OR REPLACE VIEW watches AS
SELECT id, step, name, mean, min, max, norm, has_nan, has_inf, nan_count, inf_count, shape, dtype,
    file, line, rank, process, trial
FROM ops WHERE op = 'watch';

CREATE OR REPLACE VIEW history AS
SELECT h.site, h.output, h.first_step, h.last_step, s.phase, s.op, s.node,
    s.model, s.module, s.name, s.file, s.line, h.count, h.min, h.max, h.mean, h.norm,
    h.nan_count, h.inf_count, s.rank, s.process, s.trial
FROM (SELECT site_id AS site, output, step AS first_step, step AS last_step, count(*) AS count,
          min(min) AS min, max(max) AS max, avg(mean) AS mean, max(norm) AS norm,
          sum(nan_count)::BIGINT AS nan_count, sum(inf_count)::BIGINT AS inf_count
      FROM raw.ops WHERE batch IS DISTINCT FROM 0 GROUP BY site_id, output, step
      UNION ALL
      SELECT site_id, output, first_step, last_step, sum(count)::BIGINT, min(min), max(max),
          sum(mean * means) / nullif(sum(means), 0), max(norm),
          sum(nan_count)::BIGINT, sum(inf_count)::BIGINT
      FROM raw.summaries GROUP BY site_id, output, first_step, last_step) h
LEFT JOIN sites s USING (site)
WHERE raw.is_shown(s.trial);

CREATE OR REPLACE VIEW incidents AS
SELECT i.id, i.step, i.kind, i.message, s.file, s.line, s.source, i.time, p.rank, p.process,
    p.trial
FROM (FROM raw.incidents
      UNION ALL
      FROM raw.suspicions WHERE id IN (
          SELECT process::BIGINT * 1000000000000 + open_suspicion FROM raw.processes
          WHERE state = 'killed')) i
LEFT JOIN sites s ON s.site = i.site_id
JOIN processes p ON p.process = i.id // 1000000000000;

CREATE OR REPLACE VIEW gaps AS
SELECT g.reason, g.first_step, g.last_step, g.last_id - g.first_id + 1 AS records,
    g.first_id, g.last_id, p.rank, p.process, p.trial
FROM raw.gaps g JOIN processes p USING (process)
UNION ALL
SELECT 'lost evidence', NULL, NULL, lost_events, NULL, NULL, rank, process, trial
FROM raw.processes WHERE lost_events > 0 AND raw.is_shown(trial);
