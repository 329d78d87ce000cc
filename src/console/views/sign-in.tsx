import { ErrorNotice, Title } from '../components/basics.tsx';
import { signIn } from '../session.ts';

export function SignIn({ wasRejected }: { wasRejected: boolean }) {
  function handleSubmit(event: SubmitEvent) {
    event.preventDefault();
    signIn(String(new FormData(event.target as HTMLFormElement).get('token')).trim());
  }
  return (
    <form class="sign-in" onSubmit={handleSubmit}>
      <Title text="Sign in" />
      <p>
        Open the link that Millrace printed in your terminal, or paste the admin token. To print the token, run this in
        the server's working directory:
      </p>
      <pre>cat .millrace/tokens/admin</pre>
      <p class="quiet">
        If the server was started with <code>MILLRACE_TOKEN</code>, use its value.
      </p>
      {wasRejected && (
        <ErrorNotice error={{ message: 'The token is invalid.', hint: 'Enter the admin token of this server.' }} />
      )}
      <label class="field">
        Token
        <input name="token" type="password" required pattern="\s*[!-~]+\s*" autocomplete="off" />
      </label>
      <button type="submit" class="primary">
        Sign in
      </button>
    </form>
  );
}
