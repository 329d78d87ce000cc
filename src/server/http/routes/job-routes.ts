import { z } from 'zod';
import type { Service } from '../../service.ts';
import type { App } from '../app.ts';
import { MAX_DEPLOY_BYTES } from '../limits.ts';
import { Job, JobDetail, NameParams, Overrides, Run } from '../schemas.ts';

const DeployRequest = Overrides.extend({
  keepsOverrides: z.boolean().optional().describe('Keep the params and settings of the previous version.'),
  bundle: z.string().describe('The base64-encoded bundle that "millrace deploy" creates.'),
});

export type JobService = Pick<Service, 'deployJob' | 'listJobs' | 'getJob' | 'setJobPaused' | 'removeJob' | 'startRun'>;

export function addJobRoutes(app: App, service: JobService): void {
  app.post(
    '/v1/jobs',
    {
      bodyLimit: MAX_DEPLOY_BYTES,
      schema: { summary: 'Deploy a job, or a new version of one', body: DeployRequest, response: { 200: JobDetail } },
    },
    ({ body: { bundle, keepsOverrides, ...overrides } }) =>
      service.deployJob(Buffer.from(bundle, 'base64'), overrides, keepsOverrides),
  );
  app.get('/v1/jobs', { schema: { summary: 'List the jobs', response: { 200: z.array(Job) } } }, () =>
    service.listJobs(),
  );
  app.get(
    '/v1/jobs/:name',
    { schema: { summary: 'A job, with its params and settings', params: NameParams, response: { 200: JobDetail } } },
    ({ params }) => service.getJob(params.name),
  );
  app.patch(
    '/v1/jobs/:name',
    {
      schema: {
        summary: "Pause or resume a job's schedule",
        params: NameParams,
        body: z.strictObject({ isPaused: z.boolean() }),
        response: { 200: Job },
      },
    },
    ({ params, body }) => service.setJobPaused(params.name, body.isPaused),
  );
  app.delete(
    '/v1/jobs/:name',
    { schema: { summary: 'Remove a job', params: NameParams, response: { 200: NameParams } } },
    async ({ params }) => {
      await service.removeJob(params.name);
      return params;
    },
  );
  app.post(
    '/v1/jobs/:name/runs',
    { schema: { summary: 'Start a run', params: NameParams, body: Overrides.nullish(), response: { 201: Run } } },
    async ({ params, body }, reply) => {
      const run = await service.startRun(params.name, body ?? {});
      return reply.code(201).header('location', `/v1/runs/${run.id}`).send(run);
    },
  );
}
