import { z } from 'zod';
import type * as api from '../../../client/api-types.ts';
import { SUBTASK_STATES } from '../../../client/api-types.ts';
import type { Subtasks } from '../../subtasks/subtasks.ts';
import type { App } from '../app.ts';
import { countSchema, IdParams, Status } from '../schemas.ts';

const stateSchema = z.enum(SUBTASK_STATES);
const SubtaskParams = IdParams.extend({ subtask: z.string() });
const TextPreview = z.object({ text: z.string(), isCut: z.boolean() }).meta({ id: 'Shown' });
const commonFields = { id: z.string(), label: z.string().nullable(), state: stateSchema };

const SubtaskQuery = z.strictObject({
  state: stateSchema.optional(),
  search: z.string().max(1000).optional().describe('A case-insensitive substring of the label.'),
  after: z.string().optional().describe('The `next` of the previous page.'),
  limit: countSchema.pipe(z.number().min(1).max(1000)).optional().describe('From 1 to 1000. The default is 100.'),
});

const DetailQuery = z.strictObject({
  whole: z.enum(['true', 'false']).optional().describe('Unless true, each text is truncated to 16KB.'),
});

const SubtaskList = z
  .object({
    counts: z.record(stateSchema, z.number()),
    matches: z.number(),
    subtasks: z.array(z.object({ ...commonFields, attempts: z.number() })),
    next: z.string().nullable(),
  })
  .meta({ id: 'SubtaskList' }) satisfies z.ZodType<api.SubtaskList>;

const SubtaskDetail = z
  .object({
    ...commonFields,
    input: TextPreview,
    result: TextPreview.nullable(),
    attempts: z.array(
      z.object({
        attempt: z.number(),
        worker: z.string().nullable(),
        workerName: z.string().nullable(),
        error: z.string().nullable(),
        log: TextPreview,
      }),
    ),
  })
  .meta({ id: 'SubtaskDetail' }) satisfies z.ZodType<api.SubtaskDetail>;

const RerunResult = z
  .object({ run: z.string().describe('The id of the run that re-executes the subtasks.'), count: z.number() })
  .meta({ id: 'Rerun' }) satisfies z.ZodType<api.RerunResult>;

export function addSubtaskRoutes(app: App, service: { readonly subtasks: Subtasks }): void {
  app.get(
    '/v1/runs/:id/subtasks',
    {
      schema: {
        summary: "Count, list and search a run's subtasks",
        params: IdParams,
        querystring: SubtaskQuery,
        response: { 200: SubtaskList },
      },
    },
    ({ params, query }) => service.subtasks.listSubtasks(params.id, query),
  );
  app.get(
    '/v1/runs/:id/subtasks/:subtask',
    {
      schema: {
        summary: "A subtask's input, attempts, logs and result",
        params: SubtaskParams,
        querystring: DetailQuery,
        response: { 200: SubtaskDetail },
      },
    },
    ({ params, query }) => service.subtasks.getDetail(params.id, params.subtask, query.whole === 'true'),
  );
  app.post(
    '/v1/runs/:id/subtasks/:subtask/stop',
    { schema: { summary: 'Stop a subtask, which then fails', params: SubtaskParams, response: { 200: Status } } },
    async ({ params }) => {
      await service.subtasks.stopSubtask(params.id, params.subtask);
      return { status: 'stopping' };
    },
  );
  app.post(
    '/v1/runs/:id/subtasks/:subtask/rerun',
    { schema: { summary: 'Rerun a failed subtask', params: SubtaskParams, response: { 200: RerunResult } } },
    ({ params }) => service.subtasks.rerunSubtasks(params.id, params.subtask),
  );
  app.post(
    '/v1/runs/:id/subtasks/rerun-failed',
    { schema: { summary: 'Rerun all the subtasks that failed', params: IdParams, response: { 200: RerunResult } } },
    ({ params }) => service.subtasks.rerunSubtasks(params.id),
  );
}
