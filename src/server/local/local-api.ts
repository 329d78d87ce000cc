/** Serves the server's routes for one local run. Operations that require a server fail with a hint. */

import { waitWithTimeout } from '../../base/async/timer.ts';
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import type { App } from '../http/app.ts';
import { addClusterRoutes } from '../http/routes/cluster-routes.ts';
import { addConsoleRoutes } from '../http/routes/console-route.ts';
import { addEventRoute } from '../http/routes/event-route.ts';
import { addJobRoutes } from '../http/routes/job-routes.ts';
import { addOutputRoutes } from '../http/routes/output-routes.ts';
import { addRunRoutes } from '../http/routes/run-routes.ts';
import { addSubtaskRoutes } from '../http/routes/subtask-routes.ts';
import { CANCEL_TIMEOUT_MS } from '../limits.ts';
import { createAlreadyFinishedError, readRejectFiles } from '../runs/run-reader.ts';
import { Subtasks } from '../subtasks/subtasks.ts';
import type { LocalRun } from './local-run.ts';

const USE_SERVER_HINT = 'Start "millrace server", and deploy the job with "millrace deploy".';

const createUnsupportedHandler = (action: string, hint: string) => (): never => {
  throw new MillraceError('CONFLICT', `The console of "millrace run" cannot ${action}.`, { hint });
};

function assertMatchesLocal(kind: 'job' | 'run', requested: string, expected: string): void {
  if (requested === expected) return;
  throw new MillraceError('NOT_FOUND', `There is no ${kind} ${inspectValue(requested)}.`, {
    hint: `This console shows only the ${kind} ${expected}.`,
  });
}

export function addLocalApi(app: App, localRun: LocalRun): void {
  const { coordinator, log, abortController, outcome } = localRun.handle;
  const assertRunId = (id: string) => assertMatchesLocal('run', id, localRun.id);
  const assertJobName = (name: string) => assertMatchesLocal('job', name, localRun.run.job);
  const getRun = async (id: string) => {
    assertRunId(id);
    return localRun.detail;
  };

  addConsoleRoutes(app);
  addEventRoute(app, { role: 'leader', events: localRun.events });
  addJobRoutes(app, {
    listJobs: async () => [localRun.job],
    async getJob(name) {
      assertJobName(name);
      return localRun.jobDetail;
    },
    deployJob: createUnsupportedHandler('deploy a job', USE_SERVER_HINT),
    setJobPaused: createUnsupportedHandler('pause or resume a schedule', USE_SERVER_HINT),
    removeJob: createUnsupportedHandler('remove its job', 'Press Ctrl-C in its terminal to close it.'),
    startRun: createUnsupportedHandler(
      'start another run',
      'Run the command again, or deploy the job to "millrace server".',
    ),
  });
  addRunRoutes(app, {
    getRun,
    async getCharts(id) {
      assertRunId(id);
      return coordinator.getCharts();
    },
    async listRuns({ job, state = localRun.run.state, before } = {}) {
      if (job !== undefined) assertJobName(job);
      if (before !== undefined) assertRunId(before);
      return before === undefined && state === localRun.run.state ? [localRun.run] : [];
    },
    async cancelRun(id) {
      assertRunId(id);
      if (localRun.run.state !== 'running' && localRun.run.state !== 'cancelled')
        throw createAlreadyFinishedError(localRun.run);
      abortController.abort();
      await waitWithTimeout(outcome, CANCEL_TIMEOUT_MS);
      return localRun.run;
    },
    resumeRun: createUnsupportedHandler(
      'resume its run',
      'Press Ctrl-C in its terminal, and run the command again with --resume.',
    ),
  });
  addOutputRoutes(app, {
    getRun,
    readLogs: (_, offset, { follow }, signal) => log.read(offset, follow, signal),
    readRejects(id) {
      assertRunId(id);
      return readRejectFiles(localRun.loadedRun.spec.settings, id);
    },
    readResults: createUnsupportedHandler(
      'return results',
      'Results are written to the standard output of the command.',
    ),
  });
  addSubtaskRoutes(app, {
    subtasks: new Subtasks({
      async getSource(id) {
        assertRunId(id);
        return localRun.subtaskSource;
      },
      rerunFinishedRun: createUnsupportedHandler(
        'rerun subtasks once its run has ended',
        'Run the command again, with --resume if the run failed. "millrace server" can rerun them at any time.',
      ),
    }),
  });
  addClusterRoutes(app, {
    role: 'leader',
    settingViews: localRun.detail.settings,
    listWorkers: () => localRun.workers,
    agentRegistry: {
      drainAgent: createUnsupportedHandler(
        'drain a worker',
        'Its workers end with the run. Cancel the run to stop them.',
      ),
    },
  });
}
