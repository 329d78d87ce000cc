import type { Service } from '../service.ts';
import type { App } from './app.ts';
import { addMetricsRoute } from './metrics.ts';
import { addClusterRoutes } from './routes/cluster-routes.ts';
import { addConsoleRoutes } from './routes/console-route.ts';
import { addEventRoute } from './routes/event-route.ts';
import { addIngestRoute } from './routes/ingest-route.ts';
import { addJobRoutes } from './routes/job-routes.ts';
import { addOutputRoutes } from './routes/output-routes.ts';
import { addPipeRoute } from './routes/pipe-route.ts';
import { addRunRoutes } from './routes/run-routes.ts';
import { addSubtaskRoutes } from './routes/subtask-routes.ts';
import { addWorkerLinkRoute } from './worker-link.ts';

const ROUTE_INSTALLERS = [
  addMetricsRoute,
  addJobRoutes,
  addRunRoutes,
  addSubtaskRoutes,
  addOutputRoutes,
  addPipeRoute,
  addIngestRoute,
  addEventRoute,
  addClusterRoutes,
  addWorkerLinkRoute,
  addConsoleRoutes,
];

/** Registers all routes of `millrace server`. */
export function addServerApi(app: App, service: Service): void {
  for (const addRoutes of ROUTE_INSTALLERS) addRoutes(app, service);
}
