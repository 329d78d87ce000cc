/** Streams server events. A slow client is disconnected, which bounds memory without dropping events silently. */
import { z } from 'zod';
import { MillraceError } from '../../../base/errors/errors.ts';
import type { ServerEvent } from '../../../client/api-types.ts';
import type { Service } from '../../service.ts';
import type { App } from '../app.ts';
import { MAX_EVENT_READERS, MAX_UNREAD_EVENT_BYTES } from '../limits.ts';
import { EVENT_STREAM, formatEvent, ResponseStream } from '../response-stream.ts';
import { countSchema, createTextResponseSchema } from '../schemas.ts';

const schema = {
  summary: 'Follow changes to jobs, runs and workers',
  querystring: z.object({
    progressMs: countSchema.optional().describe('The minimum interval between the progress events of a run.'),
  }),
  response: {
    200: createTextResponseSchema('Events named role, job, job-removed, run, progress and workers.', EVENT_STREAM),
  },
};

/** Allows one progress event per run every `minIntervalMs`. The first with stages and state changes always pass. */
function createProgressThrottle(minIntervalMs: number): (event: ServerEvent) => boolean {
  const dueMsByRunId = new Map<string, number>();
  return (event) => {
    if (event.type === 'run') dueMsByRunId.delete(event.run.id);
    if (event.type !== 'progress' || event.progress.state !== 'running' || minIntervalMs === 0) return true;
    const nowMs = performance.now();
    if (event.progress.stages.length === 0 || nowMs < (dueMsByRunId.get(event.id) ?? 0)) return false;
    dueMsByRunId.set(event.id, nowMs + minIntervalMs);
    return true;
  };
}

export function addEventRoute(
  app: App,
  service: Pick<Service, 'events' | 'role'> & Partial<Pick<Service, 'agentRegistry'>>,
): void {
  // The console of `millrace run` has no `agentRegistry` and serves a single run.
  const isSingleRun = !('agentRegistry' in service);
  let readerCount = 0;
  app.get('/v1/events', { schema }, async ({ query }, reply) => {
    if (readerCount >= MAX_EVENT_READERS) {
      throw new MillraceError(
        'TOO_MANY',
        `${MAX_EVENT_READERS} clients are already subscribed to events, which is the limit.`,
        {
          hint: 'Close another /v1/events connection, and retry.',
        },
      );
    }
    const stream = new ResponseStream(reply, EVENT_STREAM);
    if (stream.signal.aborted) return;
    readerCount++;
    const sendEvent = (event: ServerEvent) => stream.push(formatEvent(JSON.stringify(event), { name: event.type }));
    sendEvent({ type: 'role', role: service.role, ...(isSingleRun && { isSingleRun }) });
    const shouldSend = createProgressThrottle(query.progressMs ?? 0);
    const subscription = service.events.subscribe((event) => {
      if (!shouldSend(event)) return;
      if (stream.unsentBytes > MAX_UNREAD_EVENT_BYTES) stream.destroy();
      else sendEvent(event);
    });
    stream.signal.addEventListener('abort', () => {
      readerCount--;
      subscription.unsubscribe();
    });
  });
}
