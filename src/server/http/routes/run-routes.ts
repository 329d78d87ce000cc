import { z } from 'zod';
import type { Service } from '../../service.ts';
import type { App } from '../app.ts';
import { Charts, IdParams, Run, RunDetail, RunQuery } from '../schemas.ts';

export function addRunRoutes(
  app: App,
  service: Pick<Service, 'listRuns' | 'getRun' | 'getCharts' | 'cancelRun' | 'resumeRun'>,
): void {
  app.get(
    '/v1/runs',
    { schema: { summary: 'List runs, newest first', querystring: RunQuery, response: { 200: z.array(Run) } } },
    ({ query }) => service.listRuns(query),
  );
  app.get(
    '/v1/runs/:id',
    { schema: { summary: 'A run, with its progress or summary', params: IdParams, response: { 200: RunDetail } } },
    ({ params }) => service.getRun(params.id),
  );
  app.get(
    '/v1/runs/:id/charts',
    { schema: { summary: "A run's metrics over time, and its tasks", params: IdParams, response: { 200: Charts } } },
    ({ params }) => service.getCharts(params.id),
  );
  app.post(
    '/v1/runs/:id/cancel',
    { schema: { summary: 'Cancel a run', params: IdParams, response: { 200: Run } } },
    ({ params }) => service.cancelRun(params.id),
  );
  app.post(
    '/v1/runs/:id/resume',
    { schema: { summary: 'Continue a failed or cancelled run', params: IdParams, response: { 200: Run } } },
    ({ params }) => service.resumeRun(params.id),
  );
}
