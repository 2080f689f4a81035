"""Where secrets are kept, as data. A folder stands for everything in it."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# A host's or a user's own folder. Nothing in it is ever public, but for these files of the project's.
OWN_FOLDER = ".co"
PUBLIC_SETTINGS = ("host.yaml", ".gitignore")

# Each of the next five lists holds globs for a name in any folder. A backup, such as `master.key~`, counts as its file.
BACKUP_ENDINGS = ("~", "#", ".bak", ".backup", ".old", ".orig", ".save", ".sw[op]", ".tmp", ".[0-9]", " copy")

# Secret, as a file or as a folder.
NAMES = _words("""
    .env .env.* .envs .ssh .gnupg .netrc .git-credentials .bash_history .zsh_history ssh_host_*_key
""")

# A folder that holds one of these is a Python environment, even if it is named `.env`.
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# What `python -m venv`, uv and virtualenv put in an environment before its mark.
ENVIRONMENT_PARTS = frozenset(_words("bin include lib lib64 .gitignore .lock CACHEDIR.TAG"))

# Secret as a file. A folder with such a name is usually source code.
FILE_NAMES = _words("""
    *.env .env-* .env_* *.env.local *.env.prod *.env.production env.local env.prod env.production .dev.vars .dev.vars.*
    id_rsa* id_dsa* id_ecdsa* id_ed25519* id_xmss* *.p12 *.pfx *.ppk
    *.tfstate* master.key kubeconfig *.kubeconfig service-account*.json service_account*.json serviceAccount*.json
    .pypirc
""")

# Secret as a file that holds a private key. The same names are used for certificates and public keys.
KEY_NAMES = _words("*.pem *.key *.p8 *.der *.asc *.priv id_* *_rsa *_dsa *_ecdsa *_ed25519 *_key *-key")

# Secret as a file that git does not track. Projects often commit these on purpose, with dummy values.
UNLESS_TRACKED = _words("""
    .env.test .env.development .npmrc .envrc* *.tfvars *.tfvars.json secrets.yaml secrets.yml
    *example.env *sample.env *template.env .env[-_]example .env[-_]sample .env[-_]template .dev.vars.example
""")

# Never secret. Their backups are, since one may be a filled-in copy.
HARMLESS_NAMES = (".env.example", ".env.sample", ".env.template", ".env.dist", "id_*.pub")

# Secret as a file in a folder with this name, wherever that folder is.
IN_FOLDER = {"credentials": ".aws", "config": ".kube"}

# A bare name on the owner's list does not count below these, since libraries have files such as `config.py` too.
NOT_THE_PROJECTS_OWN = frozenset(_words(".git node_modules site-packages bower_components __pypackages__ vendor Pods"))

# In a repository, a tracked file below a folder with one of these names is test data, whatever its own name.
TEST_FOLDERS = frozenset({"test", "tests", "testdata", "fixtures", "examples"})

_CLOUD = """
    .aws .azure .oci .boto .s3cfg .gsutil .aliyun .bluemix .fly .config/gcloud .config/doctl .config/hcloud
    .config/linode-cli .config/scw .config/openstack .config/rclone .config/heroku .config/netlify .config/.wrangler
    .wrangler .cloudflared .config/configstore .local/share/com.vercel.cli .databrickscfg .terraformrc
    .terraform.d/credentials.tfrc.json .pulumi/credentials.json .vault-token .config/sops .config/op
"""
_CLUSTERS = ".kube .minikube .talos .config/argocd .config/helm/registry .config/helm/repositories.yaml"
_REGISTRIES = """
    .docker/config.json .dockercfg .config/containers/auth.json .npmrc .yarnrc .yarnrc.yml .pypirc .pip .config/pip
    .config/pypoetry/auth.toml .local/share/uv/credentials .cargo/credentials .cargo/credentials.toml .gem/credentials
    .local/share/gem/credentials .bundle/config .m2/settings.xml .m2/settings-security.xml .gradle/gradle.properties
    .composer/auth.json .config/composer/auth.json .nuget/NuGet/NuGet.Config .huggingface/token
    .cache/huggingface/token .cache/huggingface/stored_tokens .kaggle
"""
_LOGINS = """
    .config/gh .config/hub .config/glab-cli .config/git/credentials .config/github-copilot .subversion/auth .pgpass
    .my.cnf .mylogin.cnf .authinfo .password-store .pki .local/share/keyrings .local/share/kwalletd .Xauthority
    Library/Keychains .claude/.credentials.json .claude.json .codex/auth.json .gemini/oauth_creds.json
"""
_HISTORIES = """
    .history .sh_history .ash_history .python_history .node_repl_history .psql_history .mysql_history .mariadb_history
    .sqlite_history .rediscli_history .irb_history .dbshell .mongodb .histfile .zhistory .zsh_sessions .bash_sessions
    .local/share/fish/fish_history .local/share/atuin .local/share/powershell/PSReadLine .config/nushell/history.txt
    .ipython/profile_default/history.sqlite .lesshst .viminfo
"""
_BROWSERS = """
    .mozilla .config/mozilla .librewolf .thunderbird .config/google-chrome .config/google-chrome-beta
    .config/google-chrome-unstable .config/chromium .config/BraveSoftware .config/microsoft-edge .config/vivaldi
    .config/opera snap/firefox snap/chromium .var/app/org.mozilla.firefox .var/app/com.google.Chrome
    .var/app/org.chromium.Chromium Library/Safari Library/Cookies
"""
_MAC_BROWSERS = ("Google/Chrome", "Chromium", "Firefox", "BraveSoftware", "Microsoft Edge", "Arc", "Vivaldi")

# Secret in any user's home folder.
IN_HOME = frozenset(
    [
        *f"{_CLOUD} {_CLUSTERS} {_REGISTRIES} {_LOGINS} {_HISTORIES} {_BROWSERS}".split(),
        *(f"Library/Application Support/{browser}" for browser in _MAC_BROWSERS),
    ]
)

_SYSTEM = """
    /etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/master.passwd /etc/security/opasswd
    /var/backups/shadow.bak /var/backups/gshadow.bak /var/db/dslocal /etc/krb5.keytab /etc/ssl/private
    /etc/pki/tls/private /etc/dropbear /etc/wireguard /etc/letsencrypt/archive /etc/letsencrypt/accounts
    /etc/kubernetes /etc/rancher /run/secrets
"""
SYSTEM = (*_SYSTEM.split(), "/.vol")  # under the last, macOS opens any file by its inode

# The system's own folders. A `read` scope does not hide a file in one if every user of the machine may read it.
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/private/etc", "/nix/store")

# Holds host keys, which NAMES describes, beside files that anyone may read.
HOST_KEYS_FOLDER = "/etc/ssh"

# Every other device is a disk, memory or somebody's terminal.
HARMLESS_DEVICES = frozenset({"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"})
