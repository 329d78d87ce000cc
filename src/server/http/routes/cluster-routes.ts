import { z } from 'zod';
import { inspectValue, MillraceError } from '../../../base/errors/errors.ts';
import type { Service } from '../../service.ts';
import { type App, PROBE_ROUTE_CONFIG } from '../app.ts';
import { IdParams, Setting, Status, Worker } from '../schemas.ts';

export interface ClusterService extends Pick<Service, 'role' | 'settingViews' | 'listWorkers'> {
  agentRegistry: Pick<Service['agentRegistry'], 'drainAgent'>;
}

export function addClusterRoutes(app: App, service: ClusterService): void {
  app.get(
    '/readyz',
    {
      config: PROBE_ROUTE_CONFIG,
      schema: { summary: 'Readiness probe: succeeds only on the leader', response: { 200: Status } },
    },
    () => {
      if (service.role === 'leader') return { status: 'ready' };
      throw new MillraceError('UNAVAILABLE', 'This server is a standby, or cannot reach its database.', {
        hint: 'Send the request to the leader.',
      });
    },
  );
  app.get('/v1/workers', { schema: { summary: 'List the workers', response: { 200: z.array(Worker) } } }, () =>
    service.listWorkers(),
  );
  app.post(
    '/v1/workers/:id/drain',
    { schema: { summary: 'Drain a worker', params: IdParams, response: { 202: IdParams } } },
    async ({ params }, reply) => {
      if (service.agentRegistry.drainAgent(params.id)) return reply.code(202).send(params);
      throw new MillraceError('NOT_FOUND', `There is no worker ${inspectValue(params.id)}.`, {
        hint: '"millrace workers" lists the worker ids.',
      });
    },
  );
  app.get(
    '/v1/settings',
    { schema: { summary: "The server's own settings", response: { 200: z.array(Setting) } } },
    () => service.settingViews,
  );
}
