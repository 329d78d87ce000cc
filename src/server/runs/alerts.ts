/**
 * Posts a run's alert to `job.alert-url`. The alert is stored with the failure, marked as sent before each request, and
 * unmarked if the request fails. The next leader therefore sends unsent alerts without duplicating any.
 */
import { setMaxListeners } from 'node:events';
import { unescape as decode } from 'node:querystring';
import { Retrier } from '../../base/async/retrier.ts';
import { waitWithTimeout } from '../../base/async/timer.ts';
import { formatErrorChain, getErrorMessage } from '../../base/errors/errors.ts';
import { ALERT_SENT } from '../../store/history-store.ts';
import type { SessionContext } from '../context.ts';
import type { Catalog } from '../jobs/catalog.ts';
import { toRunView } from '../views.ts';
import type { LiveRun } from './live-run.ts';

const TIMEOUT_MS = 10_000;
const RETRY_DELAYS_MS = [1000, 5000, 30_000, 120_000];
const STOP_TIMEOUT_MS = 2000;
const REASON_DESCRIPTIONS: Record<string, string> = {
  failed: 'failed',
  'timed-out': 'timed out',
  'no-worker': 'has no worker',
};

/** A failed call to the webhook, as opposed to a failure of the database. */
class WebhookError extends Error {}

/** Returns the failure reason, or `undefined` if the webhook accepted the alert. */
async function postAlert(url: string, idempotencyKey: string, alert: object): Promise<string | undefined> {
  const { request } = await import('undici');
  const targetUrl = new URL(url);
  const headers: Record<string, string> = { 'content-type': 'application/json', 'idempotency-key': idempotencyKey };
  try {
    if (targetUrl.username || targetUrl.password) {
      // The credentials may contain a `%` that is not a valid escape, on which `decodeURIComponent` would throw.
      const credentials = Buffer.from(decode(`${targetUrl.username}:${targetUrl.password}`));
      headers.authorization = `Basic ${credentials.toString('base64')}`;
    }
    const { statusCode, body } = await request(targetUrl.origin + targetUrl.pathname + targetUrl.search, {
      method: 'POST',
      headers,
      body: JSON.stringify(alert),
      reset: true,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    await body.dump().catch(() => {});
    return statusCode < 300 ? undefined : `the webhook returned HTTP ${statusCode}`;
  } catch (error) {
    return formatErrorChain(error);
  }
}

export class AlertSender {
  private readonly pendingDeliveries = new Map<string, Promise<void>>();
  private readonly stopController = new AbortController();

  constructor(
    private readonly context: SessionContext,
    private readonly catalog: Catalog,
  ) {
    setMaxListeners(0, this.stopController.signal);
  }

  async sendUnsentAlerts(): Promise<void> {
    for (const id of await this.context.history.listUnsentAlertRunIds()) this.sendAlert(id);
  }

  shouldAlert({ row, settings }: LiveRun): boolean {
    if (row.alert !== null || settings['job.alert-url'] === null) return false;
    const hasCapacity = this.pendingDeliveries.size < this.context.limits.unsentAlerts;
    if (!hasCapacity) this.context.log.error({ run: row.id }, 'alert dropped, as too many are unsent');
    return hasCapacity;
  }

  isSending(id: string): boolean {
    return this.pendingDeliveries.has(id);
  }

  /** Starts delivery in the background. The alert of run `id` must already be stored. */
  sendAlert(id: string): void {
    const delivery: Promise<void> = this.deliverAlert(id).finally(
      () => this.pendingDeliveries.get(id) === delivery && this.pendingDeliveries.delete(id),
    );
    this.pendingDeliveries.set(id, delivery);
    this.context.runInBackground(delivery);
  }

  stop(): Promise<void> {
    this.stopController.abort();
    return waitWithTimeout(Promise.allSettled(this.pendingDeliveries.values()), STOP_TIMEOUT_MS);
  }

  private async deliverAlert(id: string): Promise<void> {
    const { history, log } = this.context;
    const { signal } = this.stopController;
    const row = await history.findRun(id);
    const version = row && (await this.catalog.findVersion(row));
    const url = row && version?.getSettings(JSON.parse(row.overrides))['job.alert-url'];
    if (!row?.alert || !version || !url) return;
    const reason = row.alert;
    const { failure, ...run } = toRunView(row, version);
    const { packed, ...error } = failure ?? {};
    const text = `The run ${id} of ${row.job} ${REASON_DESCRIPTIONS[reason]}${failure ? `: ${failure.message}` : '.'}`;
    const retrier = new Retrier({
      isRetryable: (error) => error instanceof WebhookError,
      getDelayMs: (failureCount) => RETRY_DELAYS_MS[failureCount - 1],
      maxAttempts: RETRY_DELAYS_MS.length + 1,
      onRetry(error) {
        log.warn({ run: id, cause: getErrorMessage(error) }, 'alert failed, and will be tried again');
        return history.compareAndSetAlert(id, ALERT_SENT, reason);
      },
    });
    try {
      await retrier.run(async () => {
        if (signal.aborted || !(await history.compareAndSetAlert(id, reason, ALERT_SENT))) return;
        const cause = await postAlert(url, `${id}-${row.started_at}`, {
          reason,
          text,
          ...run,
          failure: failure && error,
        });
        if (cause !== undefined) throw new WebhookError(cause);
      }, signal);
    } catch (error) {
      if (error instanceof WebhookError) log.warn({ run: id, cause: error.message }, 'alert failed for the last time');
      else if ((error as Error).name !== 'AbortError') throw error;
    }
  }
}
