/** Zod schemas for request validation and the OpenAPI document. `satisfies` checks them against the API types. */
import { z } from 'zod';
import type * as api from '../../client/api-types.ts';
import { RUN_STATES } from '../../client/api-types.ts';
import type * as charts from '../../coordinator/metrics/charts.ts';

const timestampSchema = z.iso.datetime();
const textSchema = z.string().refine((value) => !value.includes('\0'), 'expected a string without NUL characters');
const valuesSchema = z.record(z.string(), z.unknown());
export const countSchema = z
  .string()
  .regex(/^\d{1,15}$/, 'expected a non-negative integer of at most 15 digits')
  .transform(Number);

export const NameParams = z.object({ name: textSchema });
export const IdParams = z.object({ id: textSchema });

export const Overrides = z.strictObject({
  params: z
    .record(z.string(), z.union([z.string(), z.number(), z.boolean()], 'expected a string, number or boolean'))
    .optional(),
  settings: z
    .record(
      z.string(),
      z.union([z.string(), z.number(), z.boolean(), z.null()], 'expected a string, number, boolean or null'),
    )
    .optional(),
});

export const RunQuery = z.strictObject({
  job: textSchema.optional(),
  state: z.enum(RUN_STATES).optional(),
  before: textSchema.optional().describe('The id of the last run of the previous page.'),
  limit: countSchema.pipe(z.number().min(1).max(1000)).optional().describe('From 1 to 1000. The default is 50.'),
});

export const OffsetQuery = z.strictObject({ offset: countSchema.optional().describe('How many lines to skip.') });
export const LastEventIdHeaders = z.looseObject({
  'last-event-id': countSchema.optional().describe('Overrides offset.'),
});

export const Setting = z
  .object({
    name: z.string(),
    value: z.string(),
    origin: z.enum(['default', 'config', 'job', 'environment', 'set', 'deploy', 'start']),
  })
  .meta({ id: 'Setting' }) satisfies z.ZodType<api.SettingView>;

export const Job = z
  .object({
    name: z.string(),
    version: z.int(),
    deployedAt: timestampSchema,
    schedule: z.string().nullable(),
    timeZone: z.string(),
    isPaused: z.boolean(),
    nextRunAt: timestampSchema.nullable(),
    running: z.int(),
    queued: z.int(),
  })
  .meta({ id: 'Job' }) satisfies z.ZodType<api.Job>;

export const JobDetail = Job.extend({
  declaredParams: z.array(z.object({ name: z.string(), type: z.string(), default: z.string().optional() })),
  params: valuesSchema,
  settings: z.array(Setting),
}).meta({ id: 'JobDetail' }) satisfies z.ZodType<api.JobDetail>;

const problemFields = {
  code: z.string(),
  message: z.string(),
  hint: z.string().optional(),
  place: z.string().optional(),
};

export const Problem = z.object({ error: z.object(problemFields) }).meta({ id: 'Problem' });

export const Run = z
  .object({
    id: z.string(),
    job: z.string(),
    version: z.int(),
    state: z.enum(RUN_STATES),
    trigger: z.enum(['schedule', 'request', 'pipe']),
    params: valuesSchema,
    scheduledAt: timestampSchema,
    startedAt: timestampSchema.nullable(),
    finishedAt: timestampSchema.nullable(),
    note: z.string().nullable(),
    failure: z
      .object({ ...problemFields, packed: z.any().describe("The serialized error, for Millrace's client.") })
      .nullable(),
  })
  .meta({ id: 'Run' }) satisfies z.ZodType<api.Run>;

const Progress = z.object({
  state: z.string(),
  durationMs: z.number(),
  stages: z.array(
    z.object({
      id: z.int(),
      steps: z.array(z.string()),
      tasks: z.int(),
      attempts: z.int(),
      recordsIn: z.int(),
      recordsOut: z.int(),
      busyMs: z.number(),
      starvedMs: z.number(),
      blockedMs: z.number(),
      done: z.number().optional(),
      subtasks: z.object({ total: z.int(), finished: z.int() }).optional(),
      watermark: z.number().optional(),
      lag: z.object({ records: z.number().optional(), bytes: z.number().optional() }).optional(),
    }),
  ),
  edges: z.array(
    z.object({
      from: z.int(),
      to: z.int(),
      route: z.string(),
      records: z.int(),
      sinkFill: z.number(),
      clientFill: z.number(),
    }),
  ),
  memoryBytes: z.number(),
  bottleneck: z.string(),
  checkpoint: z.object({ id: z.int(), at: timestampSchema, durationMs: z.number(), bytes: z.number() }).optional(),
  rejects: z.int().optional(),
});

export const RunDetail = Run.extend({
  settings: z.array(Setting),
  progress: Progress.nullable(),
  summary: Progress.extend({ spilledBytes: z.number(), rejects: z.int() }).nullable(),
}).meta({ id: 'RunDetail' });

export const Charts = z
  .object({
    samples: z.array(
      z.object({
        atMs: z.number(),
        recordsIn: z.array(z.int()),
        recordsOut: z.array(z.int()),
        memoryBytes: z.number(),
      }),
    ),
    tasks: z.array(
      z.object({
        stage: z.int(),
        task: z.int(),
        attempt: z.int(),
        worker: z.string(),
        thread: z.int(),
        startMs: z.number(),
        endMs: z.number().nullable(),
        state: z.enum(['running', 'finished', 'stopped']),
      }),
    ),
  })
  .meta({ id: 'Charts' }) satisfies z.ZodType<charts.Charts>;

export const Worker = z
  .object({
    id: z.string(),
    name: z.string(),
    address: z.string(),
    isLocal: z.boolean(),
    state: z.enum(['ready', 'draining']),
    threads: z.int(),
    memoryBytes: z.number(),
    runs: z.int(),
    joinedAt: timestampSchema,
    load: z.number(),
    usedBytes: z.number(),
    permits: z.int(),
  })
  .meta({ id: 'Worker' }) satisfies z.ZodType<api.WorkerStatus>;

export const Status = z.object({ status: z.string() });

/** Creates the OpenAPI schema of a text response with one of `contentTypes`. */
export const createTextResponseSchema = (description: string, ...contentTypes: string[]) => ({
  description,
  content: Object.fromEntries(contentTypes.map((contentType) => [contentType, { schema: z.string() }])),
});
