/** The Fastify app without the API routes. A route requires the admin token unless it sets `config.token`. */
import { X509Certificate } from 'node:crypto';
import { createServer } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import type { AddressInfo } from 'node:net';
import swagger from '@fastify/swagger';
import fastify, { type FastifyBaseLogger } from 'fastify';
import { jsonSchemaTransform, jsonSchemaTransformObject, type ZodTypeProvider } from 'fastify-type-provider-zod';
import { getErrorMessage, inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { formatCount } from '../../base/settings/units.ts';
import type { TokenKind } from '../../base/tokens.ts';
import { type AccessOptions, checkHostAndOrigin, checkToken } from './access.ts';
import { MAX_BODY_BYTES } from './limits.ts';
import { LinkAwareRequest } from './link-aware-request.ts';
import { sendProblem } from './problems.ts';
import { createTextResponseSchema, Problem, Status } from './schemas.ts';
import { compileValidator } from './validation.ts';

declare module 'fastify' {
  interface FastifyContextConfig {
    token?: TokenKind | 'none';
    /** Marks a health probe, which exposes no data and has no side effects, so it skips the `Host` check. */
    isProbe?: boolean;
    /** Marks a high-frequency route, whose successful requests are not logged. */
    isFrequent?: boolean;
  }
}

export interface AppOptions extends Omit<AccessOptions, 'certificate'> {
  log: FastifyBaseLogger;
  tls?: { cert: Buffer; key: Buffer };
}

export const PROBE_ROUTE_CONFIG = { token: 'none', isProbe: true } as const;

const SERVER_OPTIONS = {
  IncomingMessage: LinkAwareRequest,
  // A /pipe request body can stream for hours, so only the headers have a timeout.
  requestTimeout: 0,
  headersTimeout: 30_000,
  // Exceeds the usual 60 s idle timeout of load balancers, so they never reuse a connection that is closing.
  keepAliveTimeout: 72_000,
  keepAlive: true,
  keepAliveInitialDelay: 30_000,
};

function parseJson(body: string): unknown {
  try {
    return body === '' ? undefined : JSON.parse(body);
  } catch (error) {
    // The parser's message can quote the body, which may contain a password, so only the position is reported.
    const position = / at position (\d+)(?: \(line \d+ column \d+\))?$/.exec(getErrorMessage(error))?.[1];
    throw new MillraceError(
      'BAD_USAGE',
      `The request's body (${formatCount(Buffer.byteLength(body))} bytes) is not valid JSON${position ? ` at position ${position}` : ''}.`,
      {
        hint: 'Send an object, such as {"params":{"day":"monday"}}.',
      },
    );
  }
}

export async function createApp({ log, tls, ...accessOptions }: AppOptions) {
  const access: AccessOptions = { ...accessOptions, certificate: tls && new X509Certificate(tls.cert) };
  const app = fastify({
    serverFactory: (handler) =>
      tls ? createSecureServer({ ...SERVER_OPTIONS, ...tls }, handler) : createServer(SERVER_OPTIONS, handler),
    // Fastify's request logs include the query string, which may contain a password.
    loggerInstance: log.child({}, { level: 'error', serializers: { req: () => undefined } }),
    bodyLimit: MAX_BODY_BYTES,
    routerOptions: { maxParamLength: 1024 },
    forceCloseConnections: true,
    return503OnClosing: false,
    exposeHeadRoutes: false,
    frameworkErrors: sendProblem,
  }).withTypeProvider<ZodTypeProvider>();

  app.setValidatorCompiler(compileValidator);
  app.setSerializerCompiler(() => (payload) => JSON.stringify(payload));
  app.setErrorHandler(sendProblem);
  app.setNotFoundHandler(({ method, url }) => {
    throw new MillraceError('NOT_FOUND', `There is no route ${method} ${inspectValue(url.split('?')[0])}.`, {
      hint: '/v1/openapi.json lists all routes.',
    });
  });
  // Parse every content type as JSON, because `curl -d` sends `application/x-www-form-urlencoded`.
  app.removeAllContentTypeParsers();
  app.addContentTypeParser('*', { parseAs: 'string' }, async (_: unknown, body: string) => parseJson(body));

  app.addHook('onRequest', async ({ headers, method, ip, routeOptions }, reply) => {
    const { token = 'admin', isProbe, isFrequent } = routeOptions.config;
    reply.headers({ 'cache-control': 'no-store', 'x-content-type-options': 'nosniff' });
    if (isProbe) return;
    reply.raw.once('close', () => {
      const { statusCode: status, elapsedTime } = reply;
      if ((method !== 'GET' && !isFrequent) || status >= 400)
        log.info({ method, route: routeOptions.url, status, ip, ms: Math.round(elapsedTime) }, 'request');
    });
    checkHostAndOrigin(access, headers);
    if (token !== 'none') checkToken(access, token, headers);
  });

  await app.register(swagger, {
    openapi: {
      openapi: '3.1.0',
      info: { title: 'Millrace', version: '1' },
      components: { securitySchemes: { token: { type: 'http', scheme: 'bearer' } } },
    },
    transformObject: jsonSchemaTransformObject,
    transform(document) {
      const { schema, route } = document;
      const response = { ...(schema.response as object), default: Problem };
      const security = route.config?.token === 'none' ? [] : [{ token: [] }];
      return jsonSchemaTransform({ ...document, schema: { ...schema, response, security } });
    },
  });
  app.get(
    '/v1/openapi.json',
    {
      schema: {
        summary: 'This document',
        response: { 200: createTextResponseSchema('OpenAPI 3.1', 'application/json') },
      },
    },
    async (_, reply) => reply.type('application/json').send(JSON.stringify(app.swagger())),
  );
  app.get(
    '/healthz',
    {
      config: PROBE_ROUTE_CONFIG,
      exposeHeadRoute: true,
      schema: { summary: 'Liveness probe', response: { 200: Status } },
    },
    () => ({ status: 'ok' }),
  );
  return app;
}

export type App = Awaited<ReturnType<typeof createApp>>;

/** Returns the bound port. */
export async function startListening({ server }: App, host: string, port: number): Promise<number> {
  try {
    await new Promise<void>((resolve, reject) => server.once('error', reject).listen(port, host, resolve));
    return (server.address() as AddressInfo).port;
  } catch (error) {
    throw new MillraceError('BAD_USAGE', `Cannot listen on ${host}, port ${port}: ${getErrorMessage(error)}.`, {
      hint: 'If a Millrace server is already listening on that port, use it. Otherwise set a different --port.',
    });
  }
}
